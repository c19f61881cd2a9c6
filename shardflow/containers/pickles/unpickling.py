"""Reads a pickle as data. It imports nothing and calls nothing: every object stays an inert `Record`."""

import io
import pickletools
import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from shardflow.checkpoint.values import Global, Record
from shardflow.containers.pickles import limits
from shardflow.containers.pickles.folding import Folding, fetched_indices
from shardflow.errors import CheckpointError

ORDERED_DICT = Global("collections", "OrderedDict")

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_VALUES = frozenset(
    """INT LONG LONG1 LONG4 FLOAT BINFLOAT BYTEARRAY8 BINBYTES SHORT_BINBYTES BINBYTES8
    UNICODE BINUNICODE BINUNICODE8 STRING BINSTRING SHORT_BINSTRING""".split()  # noqa: SIM905
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
#: How many objects the rarer opcodes count as.
_OBJECTS_MADE = {"EMPTY_LIST": 1, "EMPTY_SET": 3, "FROZENSET": 2, "NEWOBJ_EX": 1, "GLOBAL": 1, "STACK_GLOBAL": 1}
_LONGEST_REASON = 200
_MOST_ATTRIBUTES = 100
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, struct.error)
_INT, _INDEX = struct.Struct("<i").unpack_from, struct.Struct("<I").unpack_from


class CutShort(ValueError):
    """The data ends before the pickle does. It is the cause of the `CheckpointError` that `unpickle` raises."""


def unpickle(data: bytes, load_storage: Callable[[Any], Any], folding: Folding | None = None) -> tuple[Any, int]:
    """The value and the pickle's protocol. `load_storage` resolves torch's persistent ids."""
    try:
        value, protocol = _run(data, load_storage, folding)
    except _MALFORMED as error:
        raise CheckpointError(f"its pickle is malformed ({str(error)[:_LONGEST_REASON]})") from error
    limits.check_structure(value, limits.MAX_HELD_VALUES if folding else limits.MAX_OPERATIONS)
    return value, protocol


def _run(data: bytes, load_storage: Callable[[Any], Any], folding: Folding | None) -> tuple[Any, int]:
    """This loop runs 65 times for each chunk of a DCP checkpoint, so its opcodes are numbers, the commonest first."""
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[int, Any] = {}
    #: The memo's index for each object that may yet be folded, by its id.
    unfolded: dict[int, int] = {}
    fetched, stream = fetched_indices(data) if folding else None, io.BytesIO(data)
    calls, states = folding[:2] if folding else ({}, {})
    most_operations, most_objects = limits.RECOUNT_AT if folding else (limits.MAX_OPERATIONS, limits.MAX_OBJECTS)
    protocol, at, memoized, operations, objects = 2, 0, 0, 0, 0
    value: Any
    try:
        while True:
            for _ in range(limits.OPERATIONS_AT_ONCE):
                at += 1
                code = data[at - 1]
                if code == 0x94:  # MEMOIZE
                    if fetched is None:
                        memo[memoized] = stack[-1]
                    elif memoized in fetched:
                        memo[memoized], unfolded[id(stack[-1])] = stack[-1], memoized
                    memoized += 1
                elif code == 0x68:  # BINGET
                    at += 1
                    stack.append(memo[data[at - 1]])
                elif code == 0x4B:  # BININT1
                    at += 1
                    stack.append(data[at - 1])
                elif code == 0x6A:  # LONG_BINGET
                    at += 4
                    stack.append(memo[_INDEX(data, at - 4)[0]])
                elif code >= 0x81 and code <= 0x8C:
                    if code == 0x85:  # TUPLE1
                        stack[-1] = (stack[-1],)
                    elif code == 0x86:  # TUPLE2
                        value = stack.pop()
                        stack[-1] = stack[-1], value
                    elif code == 0x81:  # NEWOBJ
                        value = stack.pop()
                        stack[-1] = _made(stack[-1], value, True)
                    elif code == 0x8C:  # SHORT_BINUNICODE
                        at += 1
                        size = data[at - 1]
                        at += size
                        stack.append(data[at - size : at].decode("utf-8", "surrogatepass"))
                        continue
                    elif code == 0x87:  # TUPLE3
                        stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
                    else:
                        name, value, at = _read_opcode(stream, at - 1)
                        _apply(name, value, stack, load_storage)
                        continue
                    objects += 1
                elif code == 0x52:  # REDUCE
                    value, objects = stack.pop(), objects + 1
                    fold = calls.get(stack[-1].name) if type(stack[-1]) is Global else None
                    stack[-1] = fold(value) if fold else _made(stack[-1], value, False)
                elif code == 0x28:  # MARK
                    outer.append(stack)
                    stack, objects = [], objects + 1
                elif code == 0x29:  # EMPTY_TUPLE
                    stack.append(())
                elif code == 0x7D:  # EMPTY_DICT
                    stack.append({})
                    objects += 1
                elif code == 0x75:  # SETITEMS
                    value, stack = stack, outer.pop()
                    _set_items(stack[-1], folding.items(value) if folding else value)
                elif code == 0x62:  # BUILD
                    state, value = stack.pop(), stack[-1]
                    if type(value) is not Record:
                        _set_attributes(value, state)
                    elif type(value.factory) is Global and value.factory.name in states:
                        stack[-1] = states[value.factory.name](state)
                        if id(value) in unfolded and memo[index := unfolded.pop(id(value))] is value:
                            memo[index] = stack[-1]
                    else:
                        value.state = state
                elif code == 0x4D:  # BININT2
                    at += 2
                    stack.append(data[at - 2] | data[at - 1] << 8)
                elif code == 0x4A:  # BININT
                    at += 4
                    stack.append(_INT(data, at - 4)[0])
                elif code == 0x72 or code == 0x71:  # LONG_BINPUT, BINPUT
                    at += 4 if code == 0x72 else 1
                    index = _INDEX(data, at - 4)[0] if code == 0x72 else data[at - 1]
                    if fetched is None:
                        memo[index] = stack[-1]
                    elif index in fetched:
                        memo[index], unfolded[id(stack[-1])] = stack[-1], index
                    memoized += index == memoized
                elif code == 0x74:  # TUPLE
                    value, stack = stack, outer.pop()
                    stack.append(tuple(value))
                elif code == 0x58:  # BINUNICODE
                    at += 4
                    size = _INDEX(data, at - 4)[0]
                    at += size
                    stack.append(data[at - size : at].decode("utf-8", "surrogatepass"))
                elif code == 0x2E:  # STOP
                    return stack.pop(), protocol
                else:
                    name, value, at = _read_opcode(stream, at - 1)
                    objects += _OBJECTS_MADE.get(name, 0)
                    if name == "PROTO":
                        protocol = value
                    elif name == "PUT":
                        memo[value] = stack[-1]
                    elif name == "GET":
                        stack.append(memo[value])
                    elif pickletools.markobject in _OPCODES[code].stack_before:
                        value, stack = stack, outer.pop()
                        _close_mark(name, value, stack)
                    elif name == "SETITEM":
                        value = _take(stack, 2)
                        _set_items(stack[-1], folding.items(value) if folding else value)
                    else:
                        _apply(name, value, stack, load_storage)
            operations += limits.OPERATIONS_AT_ONCE
            if operations > most_operations or objects > most_objects:
                if not folding:
                    raise limits.too_much_work(objects)
                operations, objects = limits.count_held([stack, outer, list(memo.values())])
    except _MALFORMED:
        if at > len(data):
            raise CutShort("it ends too early") from None
        raise


def _read_opcode(stream: io.BytesIO, at: int) -> tuple[str, Any, int]:
    """The name and the argument of the opcode at a position, and the position after it."""
    stream.seek(at)
    code = stream.read(1)
    if code[0] not in _OPCODES:
        raise ValueError(f"at position {at}, opcode {code!r} unknown")
    opcode = _OPCODES[code[0]]
    try:
        argument = opcode.arg.reader(stream) if opcode.arg else None
    except ValueError as error:
        if not stream.read(1):
            raise CutShort(error) from None
        raise
    return opcode.name, argument, stream.tell()


def _take(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _made(factory: Any, args: Any, new: bool, kwargs: Any = None) -> Any:
    if type(args) is not tuple or not (kwargs is None or isinstance(kwargs, dict)):
        raise ValueError("a call without a tuple of arguments")
    if not args and type(factory) is Global and factory.name == ORDERED_DICT.name and factory == ORDERED_DICT:
        return OrderedDict()
    return Record(factory, args, None, new, kwargs, [], [])


def _apply(name: str, argument: Any, stack: list[Any], load_storage: Callable[[Any], Any]) -> None:
    if name in _VALUES or name in _CONSTANTS:
        stack.append(_CONSTANTS.get(name, argument))
        return
    match name:
        case "BINPERSID":
            limits.check_key(stack[-1])
            stack.append(load_storage(stack.pop()))
        case "EMPTY_LIST":
            stack.append([])
        case "EMPTY_SET":
            stack.append(_set("set", []))
        case "APPEND":
            _close_mark("APPENDS", _take(stack, 1), stack)
        case "NEWOBJ_EX":
            factory, args, kwargs = _take(stack, 3)
            stack.append(_made(factory, args, True, kwargs))
        case "GLOBAL":
            stack.append(Global(*argument.split(" ", 1)))
        case "STACK_GLOBAL":
            names = _take(stack, 2)
            if not all(isinstance(part, str) for part in names):
                raise ValueError("a class's name is not text")
            stack.append(Global(*names))
        case "POP":
            stack.pop()
        case "DUP":
            stack.append(stack[-1])
        case "FRAME":
            pass
        case _:
            raise ValueError(f"torch.save never writes the opcode {name}")


def _close_mark(name: str, values: list[Any], stack: list[Any]) -> None:
    match name:
        case "APPENDS":
            (stack[-1].elements if isinstance(stack[-1], Record) else stack[-1]).extend(values)
        case "ADDITEMS":
            stack[-1].args[0].extend(values)
        case "FROZENSET":
            stack.append(_set("frozenset", values))
        case "POP_MARK":
            pass
        case _:
            raise ValueError(f"torch.save never writes the opcode {name}")


def _set_items(target: Any, values: list[Any]) -> None:
    """`values` are keys and values in turn."""
    if isinstance(target, dict):
        for at in range(0, len(values), 2):
            if type(key := values[at]) is tuple:
                limits.check_key(key)
            target[key] = values[at + 1]
    else:
        for key in values[::2]:
            limits.check_key(key)
        target.items.extend(zip(values[::2], values[1::2], strict=True))


def _set(kind: str, members: list[Any]) -> Record:
    return Record(Global("builtins", kind), (members,))


def _attribute_names(state: Any) -> list[Any]:
    if not isinstance(state, dict) or len(state) > _MOST_ATTRIBUTES:
        raise ValueError("a dict's attributes are not a few names")
    return list(state)


def _set_attributes(target: Any, state: Any) -> None:
    if not isinstance(target, OrderedDict) or any(hasattr(OrderedDict, key) for key in _attribute_names(state)):
        raise ValueError(f"state for a {type(target).__name__}")
    vars(target).update(state)  # A state dict's `_metadata`.
