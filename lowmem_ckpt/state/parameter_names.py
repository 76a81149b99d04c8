"""The names of an optimizer's parameters, by which its state is matched.

Every loader pairs state with parameters by position, whatever its state dict looks like. So a load
puts the live parameters in the saved order, and back afterwards.
"""

import contextlib
import functools
import itertools
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from lowmem_ckpt import cleanup, torch_private
from lowmem_ckpt.formats.tensor_file import TensorFile
from lowmem_ckpt.state import optimizer_notes
from lowmem_ckpt.state.keys import without_wrappers
from lowmem_ckpt.state.mismatch import mismatch
from lowmem_ckpt.state.optimizer_notes import Notes, parameters_of
from lowmem_ckpt.state.optimizer_state import has_torchs_step, is_state_dict, torch_name
from lowmem_ckpt.state.optimizers import with_inner

logger = logging.getLogger(__name__)

# Returns the recoverable of this name, or None.
Find = Callable[[str], Any]
# The parameters of each group.
Order = list[list[torch.Tensor]]


def with_names(obj: Any, state_dict: Any, recoverables: Mapping[str, Any]) -> Any:
    """Return what is saved for `obj`, which may be an optimizer of the other `recoverables`."""
    if not isinstance(obj, torch.optim.Optimizer) or type(state_dict) not in (dict, OrderedDict):
        return state_dict
    notes = Notes()
    if (names := _names(obj, recoverables)).strip():
        notes = Notes(names, tuple(map(len, _order(obj))))
    if not has_torchs_step(obj):
        dtypes, strides = optimizer_notes.dtypes_of(obj), optimizer_notes.strides_of(state_dict)
        notes = notes._replace(dtypes=dtypes, strides=strides)
    return optimizer_notes.with_notes(state_dict, notes) if any(notes) else state_dict


def _names(optimizer: torch.optim.Optimizer, recoverables: Mapping[str, Any]) -> str:
    """A parameter that no recoverable holds gets an empty line."""
    names: dict[int, str] = {}
    for holder, obj in recoverables.items():
        if isinstance(obj, torch.nn.Module):
            names = torch_private.parameter_names(obj, f"{holder}/") | names
    return "\n".join([names.get(id(p), "") for p in parameters_of(optimizer)])


def _order(optimizer: torch.optim.Optimizer) -> Order:
    return [list(group["params"]) for group in getattr(optimizer, "param_groups", ())]


def _ids(order: Order) -> list[list[int]]:
    return [list(map(id, group)) for group in order]


def saved_order(file: TensorFile, optimizer: torch.optim.Optimizer, find: Find) -> Order | None:
    """Return the live parameters as they were listed at the save, if that was otherwise.

    Names count only if all of them are found. After a renaming, those that are left may well mean
    other parameters.
    """
    notes = optimizer_notes.notes_of(file.index)
    names, live = notes.names.split("\n"), _order(optimizer)
    if not notes.names or not len(names) == sum(notes.sizes) == sum(map(len, live)):
        return None
    groups = file.index["param_groups"] if is_state_dict(file.index) else None
    if groups and notes.sizes != tuple(len(group["params"]) for group in groups):
        return None  # The file has been edited.
    holders = {at: find(at) for at in dict.fromkeys(n.partition("/")[0] for n in names if n)}
    if _names(optimizer, holders) == notes.names:
        return None
    if (named := _parameters_called(list(filter(None, names)), holders)) is None:
        return None
    taken = set(map(id, named.values()))
    others = [p for p in itertools.chain(*live) if id(p) not in taken]
    if len(others) != len(names) - len(named):
        return None
    in_turn = iter(others)
    flat = iter([named[name] if name else next(in_turn) for name in names])
    order = [list(itertools.islice(flat, size)) for size in notes.sizes]
    is_possible = sorted(notes.sizes) == sorted(map(len, live))
    return order if is_possible and _ids(order) != _ids(live) else None


def _parameters_called(names: list[str], holders: Mapping[str, Any]) -> dict[str, Any] | None:
    exact, bare = {}, {}
    for holder, obj in holders.items():
        if isinstance(obj, torch.nn.Module):
            for path, parameter in obj.named_parameters(remove_duplicate=False):
                exact[holder, path] = bare[holder, without_wrappers(path)] = parameter
    found = {}
    for name in names:
        holder, _, path = name.partition("/")
        found[name] = exact.get((holder, path), bare.get((holder, without_wrappers(path))))
    known = {id(parameter) for parameter in found.values() if parameter is not None}
    return found if len(known) == len(names) else None


@contextlib.contextmanager
def listed_in(
    order: Order | None, optimizer: torch.optim.Optimizer, file: TensorFile, name: str
) -> Iterator[None]:
    """Give the optimizer this order of parameters for the time of a `with` block."""
    if order is None:
        yield
        return
    own = _order(optimizer)
    sharing = [o for o in with_inner(optimizer) if _ids(_order(o)) == _ids(own)]
    regrouped = [own[place] for place in _places_of_groups(order, own)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(cleanup.always(functools.partial(_sort_groups, sharing, own)))
        _sort_groups(sharing, regrouped)
        stack.enter_context(cleanup.always(functools.partial(_fill_groups, sharing, regrouped)))
        _fill_groups(sharing, order)
        # LBFGS keeps vectors over all parameters. A wrapper may make its groups anew on demand.
        if _ids(_order(optimizer)) != _ids(order) or "LBFGS" in map(torch_name, sharing):
            problem = (
                f"its parameters were listed in another order, and the state of "
                f"{type(optimizer).__name__} cannot be rearranged"
            )
            raise mismatch(file.path, name, [problem])
        yield


def report(order: Order, optimizer: torch.optim.Optimizer, name: str) -> None:
    logger.info('"%s" lists its parameters in another order now. They are matched by name.', name)
    if (places := _places_of_groups(order, _order(optimizer))) != sorted(places):
        logger.warning(
            'The parameter groups of "%s" were saved in another order. Each gets its own state and '
            "settings, but a scheduler that keeps a rate for each group still has the old order.",
            name,
        )


def _places_of_groups(order: Order, live: Order) -> list[int]:
    """For each group of `order`, choose the live one of its size that has most of its members."""
    free = {place: set(ids) for place, ids in enumerate(_ids(live))}
    places = []
    for ids in _ids(order):
        shares = {at: len(free[at].intersection(ids)) for at in free if len(live[at]) == len(ids)}
        places.append(max(shares, key=shares.__getitem__))
        del free[places[-1]]
    return places


def _sort_groups(optimizers: Sequence[torch.optim.Optimizer], order: Order) -> None:
    """The groups have these members already. Lists are changed in place, as wrappers share them."""
    for optimizer in optimizers:
        by_members = defaultdict(list)
        for group in optimizer.param_groups:
            by_members[tuple(map(id, group["params"]))].append(group)
        optimizer.param_groups[:] = [by_members[tuple(ids)].pop(0) for ids in _ids(order)]


def _fill_groups(optimizers: Sequence[torch.optim.Optimizer], order: Order) -> None:
    groups = [pair for o in optimizers for pair in zip(o.param_groups, order, strict=True)]
    labels = {
        id(parameter): label
        for group, _ in reversed(groups)
        for parameter, label in zip(group["params"], group.get("param_names", ()), strict=False)
    }
    for group, parameters in groups:
        group["params"][:] = parameters
        if "param_names" in group:
            group["param_names"] = [labels.get(id(parameter), "") for parameter in parameters]
