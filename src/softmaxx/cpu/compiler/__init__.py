"""Traces Python into LLVM IR, compiles it for this processor, and keeps the machine code on disk."""
