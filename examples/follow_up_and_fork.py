"""Going on from a finished task, and going another way from the same point.

python examples/follow_up_and_fork.py
"""

import os

from perdure import Agent, BlockingRuntime

namer = Agent("namer", model=os.environ.get("PERDURE_MODEL"), instructions="Answer with one name.")

with BlockingRuntime([namer]) as runtime:
    first = runtime.submit(namer, "Name a herb shop.")
    print(first.result())
    print(first.send("Make it a pun.").result())
    print(first.fork("It sells bread instead.").result())  # `at_seq=` forks from an earlier event
