"""A task every Monday morning. The schedule has a name, so adding it at every deploy makes only one.

python examples/weekly_report.py
perdure worker --app examples/weekly_report.py
"""

import os
import shutil

from perdure import Agent, BlockingRuntime, tool


@tool(effect="read")
def disk_usage() -> dict:
    """The disk's total, used and free bytes."""
    return shutil.disk_usage(".")._asdict()


reporter = Agent("reporter", model=os.environ.get("PERDURE_MODEL"), tools=[disk_usage])

if __name__ == "__main__":
    with BlockingRuntime([reporter], worker=False) as runtime:
        made = runtime.schedules.add(reporter, "Report on the disk.", cron="0 9 * * mon", zone="UTC", name="weekly")
        print("The next report is at", made["next_at"])
