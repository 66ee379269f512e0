"""Arrays as kernels see them: an address and strides, with no shape, no bounds checks and no reference counts.

`view[i]` drops the first axis, `view[i, j]` two, and indexing every axis gives a number. `view + i` moves along the
first axis. The last axis is contiguous. uint16 stands for bfloat16, and is read and written as float32.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

View: TypeAlias = Any

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic

BFLOAT16 = types.uint16
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()


class ViewType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, ndim: int) -> None:
        self.element, self.ndim, self.itemsize = element, ndim, element.bitwidth // 8
        super().__init__(f"View({element}, {ndim})")


@register_model(ViewType)
class _ViewModel(models.PrimitiveModel):  # type: ignore[misc]
    """The address, and then the stride in bytes of each axis but the last."""

    def __init__(self, manager: Any, view_type: ViewType) -> None:
        super().__init__(manager, view_type, ir.ArrayType(I64, view_type.ndim))


def locate(builder: Any, view_type: ViewType, view: Any, indexes: list[Any]) -> list[Any]:
    """Emit the address that these leading indexes lead to. It is followed by the strides of the axes left."""
    address, *strides = cgutils.unpack_tuple(builder, view)
    for index, stride in zip(indexes, [*strides, I64(view_type.itemsize)], strict=False):
        address = builder.add(address, builder.mul(index, stride))
    return [address, *strides[len(indexes) :]]


def read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def shaped_as(value: Any, element: Any) -> Any:
    """The IR type that has this element, and as many lanes as the value."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def widen(builder: Any, halves: Any) -> Any:
    """Emit bfloat16 bits to float32."""
    words = shaped_as(halves, I32)
    return builder.bitcast(builder.shl(builder.zext(halves, words), words(16)), shaped_as(halves, F32))


def narrow(builder: Any, floats: Any) -> Any:
    """Emit float32 to bfloat16 bits, rounding to the nearest and then to even."""
    words = shaped_as(floats, I32)
    bits = builder.bitcast(floats, words)
    nudge = builder.add(builder.and_(builder.lshr(bits, words(16)), words(1)), words(0x7FFF))
    return builder.trunc(builder.lshr(builder.add(bits, nudge), words(16)), shaped_as(floats, I16))


def _indexes(context: Any, builder: Any, index_type: Any, index: Any) -> list[Any]:
    is_tuple = isinstance(index_type, types.BaseTuple)
    pairs = zip(cgutils.unpack_tuple(builder, index), index_type, strict=True) if is_tuple else [(index, index_type)]
    return [context.cast(builder, value, kind, types.int64) for value, kind in pairs]


def _number_type(view_type: ViewType) -> Any:
    return types.float32 if view_type.element == BFLOAT16 else view_type.element


def primitive(key: Any, *patterns: Any) -> Callable[[Any], Any]:
    """Like `intrinsic`, for an operator, on arguments of these classes of Numba type.

    The function takes the arguments' types, and returns the result's type and `emit(context, builder, *args)`.
    It compiles far quicker than an overload, which builds a function of its own for each set of types.
    """

    def register(define: Callable[..., tuple[Any, Callable[..., Any]]]) -> Any:
        def typer(_template: Any, args: Any, _keywords: Any) -> Any:
            if len(args) == len(patterns) and all(map(isinstance, args, patterns)):
                args = [types.unliteral(arg) for arg in args]
                return define(*args)[0](*args)
            return None

        infer_global(key)(type("Template", (AbstractTemplate,), {"generic": typer}))
        lower_builtin(key, *patterns)(
            lambda context, builder, signature, args: define(*signature.args)[1](context, builder, *args)
        )
        return define

    return register


@primitive(operator.getitem, ViewType, types.Type)
def _get(view_type: ViewType, index_type: Any) -> Any:
    axes_left = view_type.ndim - (len(index_type) if isinstance(index_type, types.BaseTuple) else 1)

    def emit(context: Any, builder: Any, view: Any, index: Any) -> Any:
        words = locate(builder, view_type, view, _indexes(context, builder, index_type, index))
        if axes_left:
            return cgutils.pack_array(builder, words)
        value = read(builder, words[0], context.get_value_type(view_type.element))
        return widen(builder, value) if view_type.element == BFLOAT16 else value

    return ViewType(view_type.element, axes_left) if axes_left else _number_type(view_type), emit


@primitive(operator.setitem, ViewType, types.Type, types.Number)
def _set(view_type: ViewType, index_type: Any, value_type: Any) -> Any:
    def emit(context: Any, builder: Any, view: Any, index: Any, value: Any) -> None:
        (address,) = locate(builder, view_type, view, _indexes(context, builder, index_type, index))
        number = context.cast(builder, value, value_type, _number_type(view_type))
        write(builder, address, narrow(builder, number) if view_type.element == BFLOAT16 else number)

    return types.void, emit


@primitive(operator.add, ViewType, types.Integer)
def _advance(view_type: ViewType, count_type: Any) -> Any:
    def emit(context: Any, builder: Any, view: Any, count: Any) -> Any:
        address, *_ = locate(builder, view_type, view, _indexes(context, builder, count_type, count))
        return builder.insert_value(view, address, 0)

    return view_type, emit


@intrinsic
def address(_typing: Any, view: Any) -> Any:
    return types.int64(view), lambda _context, builder, _signature, args: builder.extract_value(args[0], 0)


@intrinsic
def itemsize(_typing: Any, view: Any) -> Any:
    return types.int64(view), lambda *_: I64(view.itemsize)


@intrinsic
def raw(_typing: Any, view: Any) -> Any:
    """The same memory as integers of the same size, to copy it with no conversion."""
    made = ViewType(types.Integer.from_bitwidth(8 * view.itemsize), view.ndim)
    return made(view), lambda _context, _builder, _signature, args: args[0]


@intrinsic
def as_floats(_typing: Any, view: Any) -> Any:
    """The same memory as float32."""
    return ViewType(types.float32, view.ndim)(view), lambda _context, _builder, _signature, args: args[0]


@intrinsic
def columns_from(_typing: Any, view: Any, column: Any) -> Any:
    """`view[:, column:]`"""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.insert_value(args[0], locate(builder, view, args[0], [I64(0), args[1]])[0], 0)

    return view(view, types.int64), emit


@intrinsic
def local(_typing: Any, like: Any, rows: Any, columns: Any) -> Any:
    """An uninitialised matrix on the stack, with the elements of a view or of a NumPy type. Not for use in a loop."""
    made = ViewType(like.element if isinstance(like, ViewType) else like.instance_type, 2)

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        stride = builder.mul(args[2], I64(made.itemsize))
        memory = builder.alloca(I8, builder.mul(args[1], stride))
        memory.align = 64
        return cgutils.pack_array(builder, [builder.ptrtoint(memory, I64), stride])

    return made(like, types.int64, types.int64), emit
