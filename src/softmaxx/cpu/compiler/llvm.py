"""Turns IR into object code, and object code into functions. Importing it loads LLVM, so `jit` does that late."""

from collections.abc import Callable

import llvmlite
import llvmlite.binding as binding

from softmaxx.cpu.compiler.isa import InstructionSet

VERSION = llvmlite.__version__


def _target_machine(target: InstructionSet) -> binding.TargetMachine:
    if target.triple == binding.get_process_triple():
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
    else:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc=target.relocation_model, jit=True
    )


def compile_ir(text: str, target: InstructionSet) -> bytes:
    """Kernels are vectorised, unrolled and inlined as they are traced, so they need few passes besides codegen's."""
    machine = _target_machine(target)
    module = binding.parse_assembly(f'target datalayout = "{machine.target_data}"\n{text}')
    module.triple = target.triple
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_sccp_pass()
    passes.add_aggressive_dce_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return machine.emit_object(module)


def link(code: bytes, target: InstructionSet) -> Callable[[str], int]:
    """Returns a lookup from function name to address, which gives 0 for one that is absent."""
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine(target))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    engine.close = lambda: None  # never unmapped: a daemon thread may be in the code while Python exits
    return engine.get_function_address
