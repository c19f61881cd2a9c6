"""Reads a pickle as data. It imports nothing and calls nothing: every object stays an inert `Record`."""

import pickletools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from shardflow.checkpoint.values import Global, Record
from shardflow.errors import CheckpointError

ORDERED_DICT = Global("collections", "OrderedDict")

_VALUES = frozenset(
    """INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT BYTEARRAY8 BINBYTES SHORT_BINBYTES BINBYTES8
    UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8 STRING BINSTRING SHORT_BINSTRING""".split()  # noqa: SIM905
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def unpickle(data: bytes, load_storage: Callable[[Any], Any]) -> tuple[Any, int]:
    """The value and the pickle's protocol. `load_storage` resolves torch's persistent ids."""
    try:
        return _run(data, load_storage)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise CheckpointError(f"its pickle is malformed ({error})") from error


def _run(data: bytes, load_storage: Callable[[Any], Any]) -> tuple[Any, int]:
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    protocol = 2
    argument: Any
    for opcode, argument, _ in pickletools.genops(data):
        name = opcode.name
        if name in _VALUES:
            stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(memo[argument])
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name == "MARK":
            outer.append(stack)
            stack = []
        elif pickletools.markobject in opcode.stack_before:
            marked, stack = stack, outer.pop()
            _close_mark(name, marked, stack)
        elif name == "BINPERSID":
            stack.append(load_storage(stack.pop()))
        elif name == "GLOBAL":
            stack.append(Global(*argument.split(" ", 1)))
        elif name == "PROTO":
            protocol = argument
        elif name not in ("FRAME", "STOP"):
            _apply(name, stack)
    return stack.pop(), protocol


def _take(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _apply(name: str, stack: list[Any]) -> None:
    match name:
        case "TUPLE1" | "TUPLE2" | "TUPLE3":
            stack.append(tuple(_take(stack, _TUPLE_SIZES[name])))
        case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
            kwargs = dict(stack.pop()) if name == "NEWOBJ_EX" else None
            factory, args = _take(stack, 2)
            if not isinstance(args, tuple):
                raise ValueError(f"{name} without a tuple of arguments")
            plain = factory == ORDERED_DICT and not args
            stack.append(OrderedDict() if plain else Record(factory, args, new=name != "REDUCE", kwargs=kwargs))
        case "EMPTY_DICT":
            stack.append({})
        case "EMPTY_LIST":
            stack.append([])
        case "EMPTY_SET":
            stack.append(_set("set", []))
        case "APPEND":
            _close_mark("APPENDS", _take(stack, 1), stack)
        case "SETITEM":
            _close_mark("SETITEMS", _take(stack, 2), stack)
        case "BUILD":
            _set_state(stack[-2], stack.pop())
        case "STACK_GLOBAL":
            stack.append(Global(*map(str, _take(stack, 2))))
        case "POP":
            stack.pop()
        case "DUP":
            stack.append(stack[-1])
        case _:
            raise ValueError(f"torch.save never writes the opcode {name}")


def _close_mark(name: str, values: list[Any], stack: list[Any]) -> None:
    match name:
        case "TUPLE":
            stack.append(tuple(values))
        case "APPENDS":
            (stack[-1].elements if isinstance(stack[-1], Record) else stack[-1]).extend(values)
        case "SETITEMS":
            pairs = zip(values[::2], values[1::2], strict=True)
            if isinstance(stack[-1], Record):
                stack[-1].items.extend(pairs)
            else:
                stack[-1].update(pairs)
        case "ADDITEMS":
            stack[-1].args[0].extend(values)
        case "FROZENSET":
            stack.append(_set("frozenset", values))
        case "POP_MARK":
            pass
        case _:
            raise ValueError(f"torch.save never writes the opcode {name}")


def _set(kind: str, members: list[Any]) -> Record:
    return Record(Global("builtins", kind), (members,))


def _set_state(target: Any, state: Any) -> None:
    if isinstance(target, Record):
        target.state = state
    elif isinstance(target, OrderedDict) and not any(hasattr(OrderedDict, key) for key in state):
        vars(target).update(state)  # A state dict's `_metadata`.
    else:
        raise ValueError(f"state for a {type(target).__name__}")
