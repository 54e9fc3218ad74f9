"""Joins the two kinds of kernel code.

Numba compiles `@compiled` functions, which hold the loops and branches. All else is traced: it runs once as
ordinary Python, on Values that emit instructions. Each kind can call the other. Numba sees integers and flags
as themselves and any other object as one opaque `Box`, whose attributes and methods are traced.

Tracing the vector maths is what keeps a first call short: Numba would compile each operator on its own.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils, compiler, compiler_lock, types, typing
from numba.core.imputils import lower_constant, lower_getattr_generic
from numba.core.registry import cpu_target
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_builtin, models, register_model, typeof_impl

from softmaxx.cpu.codegen import trees
from softmaxx.cpu.codegen.simd import BOOL, I64, Int, Value, as_value, call, emit, llvm_type
from softmaxx.cpu.compiler.isa import InstructionSet

Function = TypeVar("Function", bound=Callable[..., Any])
_POINTER = ir.IntType(8).as_pointer()
_PLAIN_TYPES = {trees.Leaf(I64, 0): types.int64, trees.Leaf(BOOL, 0): types.boolean}


class _Unit:
    """The program being built."""

    def __init__(self) -> None:
        self.module = ir.Module()
        self.numba_modules: list[ir.Module] = []
        self.functions: dict[Any, Any] = {}
        self.numbers = itertools.count()


_unit = _Unit()


class _Traced:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def traced(function: Function) -> Function:
    """Let @compiled code call a plain function. Methods need no mark."""
    return cast(Function, _Traced(function))


def compiled(function: Function) -> Function:
    """Have Numba compile a function, once for each combination of argument types."""

    @functools.wraps(function)
    def emit_call(*arguments: Any) -> Any:
        kinds, values = zip(*map(_pack, arguments), strict=True)
        if (function, kinds) not in _unit.functions:
            _unit.functions[function, kinds] = _compile(function, kinds)
        result = _unit.functions[function, kinds]
        context = cpu_target.target_context
        callee = context.declare_function(emit.builder.module, result.fndesc)
        returns = result.signature.return_type
        _, value = context.call_conv.call_function(emit.builder, callee, returns, kinds, values)
        return _unpack(returns, value)

    return traced(cast(Function, emit_call))


def _compile(function: Callable[..., Any], kinds: Sequence[types.Type]) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.forceinline, flags.nrt, flags.error_model = True, False, "numpy"
    context = cpu_target.target_context
    library = context.codegen().create_library(function.__name__)
    library.add_ir_module = _unit.numba_modules.append  # optimised later, as one program and for our own target
    return compiler.compile_extra(cpu_target.typing_context, context, function, kinds, None, flags, {}, library=library)


def address_of(function: Callable[..., Any], *static: Any, words: int) -> Int:
    """A C function pointer that takes `words` integers and returns one: `function(*static, *integers)`."""
    if (function, static) not in _unit.functions:
        name = f"task.{next(_unit.numbers)}"
        _unit.functions[function, static] = _define_c_function(name, functools.partial(function, *static), words)
    return Value(emit.builder.ptrtoint(_unit.functions[function, static], llvm_type(I64)), I64)


def _define_c_function(name: str, body: Callable[..., Any], words: int) -> ir.Function:
    word = llvm_type(I64)
    function = ir.Function(_unit.module, ir.FunctionType(word, [word] * words), name)
    function.attributes.add("noinline")
    with _inside(function) as builder:
        result = body(*(Value(argument, I64) for argument in function.args))
        builder.ret(as_value(0 if result is None else result).ir)
    return function


def build(exports: Callable[[], dict[str, Any]], isa: InstructionSet, machine: llvm.TargetMachine) -> bytes:
    """Object code with a C function of 64-bit integers for each of the named traced functions."""
    global _unit
    with compiler_lock.global_compiler_lock:
        _unit, emit.isa = _Unit(), isa
        cpu_target.typing_context.refresh()
        cpu_target.target_context.refresh()
        exported = exports()
        for name, body in exported.items():
            _define_c_function(name, body, len(inspect.signature(body).parameters))
        program = llvm.parse_assembly("")
        program.triple, program.data_layout = isa.triple, str(machine.target_data)
        for module in (_unit.module, *_unit.numba_modules):
            module.triple, module.data_layout = program.triple, program.data_layout
            program.link_in(llvm.parse_assembly(str(module)))
        for symbol in (*program.functions, *program.global_variables):
            if not symbol.is_declaration and symbol.name not in exported:
                symbol.linkage = "internal"
        program.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False  # done by hand
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(program, passes)
        return machine.emit_object(program)


@contextlib.contextmanager
def _inside(function: ir.Function) -> Iterator[ir.IRBuilder]:
    # Without this, LLVM splits 512-bit vectors in two on Intel processors.
    set.add(function.attributes, '"prefer-vector-width"="512"')
    outer = getattr(emit, "builder", None)
    emit.builder = ir.IRBuilder(function.append_basic_block())
    try:
        yield emit.builder
    finally:
        emit.builder = outer


class Box(types.Callable):
    """Numba's view of a tree of Values: a struct of its leaves, with the rest kept in the type."""

    def __init__(self, shape: trees.Shape) -> None:
        self.shape = shape
        self.struct = ir.LiteralStructType([llvm_type(*leaf) for leaf in trees.leaves_of(shape)])
        super().__init__(f"Box{hash(shape):x}")

    @property
    def key(self) -> trees.Shape:
        return self.shape

    def get_call_type(self, context: Any, arguments: Sequence[types.Type], keywords: Any) -> Any:
        kinds = tuple(map(types.unliteral, arguments))
        return typing.signature(_trace(operator.call, (self, *kinds))[1], *kinds, recvr=self)

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, signature: Any) -> Any:
        return Box


@register_model(Box)
class _BoxModel(models.PrimitiveModel):
    def __init__(self, manager: Any, box: Box) -> None:
        super().__init__(manager, box, box.struct)


def _pack(tree: Any) -> tuple[types.Type, Any]:
    if tree is None:
        return types.none, _POINTER(None)
    shape, leaves = trees.flatten(as_value(tree) if isinstance(tree, int) else tree)
    if isinstance(shape, trees.Leaf) and shape in _PLAIN_TYPES:
        return _PLAIN_TYPES[shape], leaves[0].ir
    return Box(shape), cgutils.make_anonymous_struct(emit.builder, [leaf.ir for leaf in leaves])


def _unpack(kind: types.Type, value: Any) -> Any:
    if isinstance(kind, Box):
        leaves = enumerate(trees.leaves_of(kind.shape))
        return trees.unflatten(kind.shape, (Value(emit.builder.extract_value(value, i), *leaf) for i, leaf in leaves))
    return None if kind == types.none else Value(value, BOOL if isinstance(kind, types.Boolean) else I64)


def _trace(body: Callable[..., Any], kinds: tuple[types.Type, ...]) -> tuple[str, types.Type]:
    """Run `body` into a function of its own. Returns its name and the type of the result it stores."""
    if (body, kinds) not in _unit.functions:
        parameters = [_POINTER, *map(cpu_target.target_context.get_value_type, kinds)]
        function = ir.Function(
            _unit.module, ir.FunctionType(ir.VoidType(), parameters), f"traced.{next(_unit.numbers)}"
        )
        function.attributes.add("alwaysinline")
        with _inside(function) as builder:
            returns, value = _pack(body(*map(_unpack, kinds, function.args[1:])))
            builder.store(value, builder.bitcast(function.args[0], value.type.as_pointer()))
            builder.ret_void()
        _unit.functions[body, kinds] = function.name, returns
    return _unit.functions[body, kinds]


def _call_traced(context: Any, builder: ir.IRBuilder, body: Any, kinds: Sequence[types.Type], values: Any) -> Any:
    name, returns = _trace(body, tuple(kinds))
    result = cgutils.alloca_once(builder, context.get_value_type(returns))
    outer, emit.builder = emit.builder, builder
    call(name, ir.VoidType(), builder.bitcast(result, _POINTER), *values)
    emit.builder = outer
    return builder.load(result)


@lower_builtin(Box, Box, types.VarArg(types.Any))
def _lower_call(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
    return _call_traced(context, builder, operator.call, signature.args, values)


@dataclasses.dataclass(frozen=True)
class _Method:
    name: str
    owner: Any

    def __call__(self, *arguments: Any) -> Any:
        return getattr(self.owner, self.name)(*arguments)


_getter = functools.cache(operator.attrgetter)


def _is_method(box: Box, name: str) -> bool:
    return inspect.isfunction(getattr(getattr(box.shape, "kind", Value), name, None))


@infer_getattr
class _BoxAttributes(AttributeTemplate):
    key = Box

    def generic_resolve(self, box: Box, name: str) -> types.Type | None:
        if name.startswith("__"):
            return None
        if _is_method(box, name):
            return Box(trees.Branch(_Method, (trees.Static(name, str), box.shape)))
        return _trace(_getter(name), (box,))[1]


@lower_getattr_generic(Box)
def _lower_attribute(context: Any, builder: ir.IRBuilder, box: Box, value: Any, name: str) -> Any:
    return value if _is_method(box, name) else _call_traced(context, builder, _getter(name), [box], [value])


@typeof_impl.register(_Traced)
def _type_of_traced(function: _Traced, context: Any) -> Box:
    return Box(trees.Static(function, _Traced))


@lower_constant(Box)
def _lower_traced(context: Any, builder: ir.IRBuilder, box: Box, function: _Traced) -> Any:
    return box.struct(ir.Undefined)
