"""The typed graph: values, nodes, the builder, the printer, the verifier and the interpreter."""
