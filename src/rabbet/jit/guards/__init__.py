"""Finding the Python state that a trace depends on.

1. `recording` reports each function that runs, and Stateful objects report their own use.
2. `accesses` reads from a function's bytecode which paths it follows, and where their values flow.
3. `calls` starts those paths at the call's variables. `explorer` and `objects` follow them through
   the live objects, before the function's first instruction, and put a guard on each step.
4. After the trace, `places` says which guards matter. One that matters and no longer holds is
   state that the function changes and depends on, which `trace` judges.
"""

from rabbet.jit.guards.buffers import Buffer
from rabbet.jit.guards.trace import Watch

__all__ = ["Buffer", "Watch"]
