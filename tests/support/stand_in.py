"""Stands in for Claude Code or Codex. Each start plays the next list of steps in the file `script`.

A step is a message to print, a line as it is, {"await": text} to read until a line has that text, or {"exit": status}.
{"file": name} waits for that file, and removes it.
"""

import json
import sys
import time
from pathlib import Path

steps, *later = json.loads(Path("script").read_text())
Path("script").write_text(json.dumps(later))
print("its last words", file=sys.stderr, flush=True)
with open("heard", "a", buffering=1) as heard:
    for step in [*steps, {"await": "the end of its input"}]:
        if isinstance(step, dict) and "await" in step:
            for line in sys.stdin:
                if heard.write(line) and step["await"] in line:
                    break
        elif isinstance(step, dict) and "file" in step:
            while not Path(step["file"]).exists():
                time.sleep(0.01)
            Path(step["file"]).unlink()
        elif isinstance(step, dict) and "exit" in step:
            sys.exit(step["exit"])
        else:
            print(step if isinstance(step, str) else json.dumps(step), flush=True)
