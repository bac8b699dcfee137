"""From the steps of a plan to loop IR, and from loop IR to LLVM text."""
