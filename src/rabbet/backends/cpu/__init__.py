"""The CPU back end: schedules, the LLVM printer and the runtime."""
