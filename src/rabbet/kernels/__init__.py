"""The loop IR, lowering to it, and the scalar semantics and vector math that all devices share."""
