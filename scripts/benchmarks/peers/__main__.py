"""One peer as a whole command: MODULE FUNCTION BATCH JOB. It prints the metric."""

import importlib
import json
import sys

module, function, batch, job = sys.argv[1:]
print(getattr(importlib.import_module(module), function)(json.loads(job), int(batch))())
