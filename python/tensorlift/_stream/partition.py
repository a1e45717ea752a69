"""Splits a model into blocks by its module tree alone, with no knowledge of architectures."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from .tables import MIN_EXPERTS, Table
from .transforms import WeightTransform

_LISTS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)


@dataclass
class Group:
    """Weights that are needed together."""

    name: str
    owners: list[torch.nn.Module]
    """The modules whose calls need them. With none, they are fetched when an operation reads one."""
    transforms: list[WeightTransform] = field(default_factory=list)
    depth: int = 0
    table: Table | None = None
    member: tuple[object, int, int] | None = None
    """If it may be one of a list of experts: a key for that list, its length, and the place in it."""


@dataclass(eq=False)
class _Owner:
    path: str
    module: torch.nn.Module
    outer: "_Owner | None"
    groups: list[Group] = field(default_factory=list)

    def blocks_held_outside(self) -> int:
        return self.outer.blocks_held_outside() + len(self.outer.groups) if self.outer else 0


def _children(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    return ((name, child) for name, child in module._modules.items() if child is not None)


def _is_callable(module: torch.nn.Module) -> bool:
    return "forward" in vars(module) or type(module).forward is not torch.nn.Module.forward


class Partition:
    """A block is kept whole if two of its size fit in the budget."""

    def __init__(
        self, model: torch.nn.Module, transforms: list[WeightTransform], tables: list[Table], budget: int
    ) -> None:
        self._transforms, self._budget = transforms, budget
        self._tables = {id(transform): table for table in tables for transform in table.transforms}
        self._own_cost: dict[torch.nn.Module, int] = {}
        for transform in (each for each in transforms if id(each) not in self._tables):
            for module in {slot.module for slot in transform.slots}:
                cost = 2 * transform.slot_bytes() + transform.scratch_bytes()
                self._own_cost[module] = self._own_cost.get(module, 0) + cost
        self._costs: dict[torch.nn.Module, int] = {}
        self._owners: dict[torch.nn.Module, _Owner] = {}
        self._covering: dict[torch.nn.Module, list[_Owner]] = {}
        self._around: dict[torch.nn.Module, list[_Owner]] = {}  # the innermost owners whose calls contain a module's
        self._visit("", model, None, listed=False)
        self._members: dict[torch.nn.Module, tuple[object, int, int]] = {}
        self._find_members(model, in_list=False)

    def _cost(self, module: torch.nn.Module) -> int:
        if module not in self._costs:
            self._costs[module] = self._own_cost.get(module, 0) + sum(self._cost(each) for each in module.children())
        return self._costs[module]

    def _is_list(self, module: torch.nn.Module) -> bool:
        return isinstance(module, _LISTS) and self._cost(module) > 0

    def _alike_members(self, module: torch.nn.Module) -> list[torch.nn.Module]:
        members = [each for each in module.children() if self._cost(each)] if self._is_list(module) else []
        return members if len(members) >= MIN_EXPERTS and len({type(each) for each in members}) == 1 else []

    def _is_experts(self, module: torch.nn.Module, whole: int) -> bool:
        """Many modules of one type that make up most of a block: experts, of which few run, or a stage's blocks."""
        return bool(self._alike_members(module)) and 2 * self._cost(module) > whole

    def _find_members(self, module: torch.nn.Module, in_list: bool) -> None:
        if in_list and not _is_callable(module):
            members, key = self._alike_members(module), object()
            self._members.update((each, (key, len(members), place)) for place, each in enumerate(members))
        for child in module.children():
            self._find_members(child, in_list or self._is_list(module))

    def _visit(self, path: str, module: torch.nn.Module, outer: _Owner | None, listed: bool) -> None:
        cost = self._cost(module)
        if not cost:
            for each in module.modules():
                self._around.setdefault(each, []).extend([outer] if outer else [])
            return
        is_leaf = cost == self._own_cost.get(module)
        is_whole = listed or not any(self._is_list(each) for each in module.modules())
        if _is_callable(module) and (is_leaf or (is_whole and cost <= self._budget)):
            self._cover(path, module, self._owners.setdefault(module, _Owner(path, module, outer)))
            return
        for name, child in _children(module):
            self._visit(f"{path}.{name}".lstrip("."), child, outer, self._is_list(module))

    def _cover(self, path: str, module: torch.nn.Module, owner: _Owner) -> None:
        covering = self._covering.setdefault(module, [])
        if owner not in covering:
            covering.append(owner)
            self._around.setdefault(module, []).append(owner)
        experts = self._is_experts(module, self._cost(owner.module))
        for name, child in _children(module):
            if experts:
                self._visit(f"{path}.{name}", child, owner, listed=True)
            else:
                self._cover(f"{path}.{name}".lstrip("."), child, owner)

    def groups(self) -> list[Group]:
        """In the order of the model's modules."""
        groups: dict[object, Group] = {}
        for number, transform in enumerate(self._transforms):
            if table := self._tables.get(id(transform)):
                name = transform.slots[0].name.rpartition(".")[0] or transform.slots[0].name
                groups.setdefault(table.module, Group(name, [table.module], table.transforms, table=table))
                continue
            owners = list(
                dict.fromkeys(owner for slot in transform.slots for owner in self._covering.get(slot.module, ()))
            )
            key = frozenset(owners) or number
            if key not in groups:
                name = owners[0].path if len(owners) == 1 and owners[0].path else transform.slots[0].name
                groups[key] = Group(name, [owner.module for owner in owners])
                for owner in owners:
                    owner.groups.append(groups[key])
            groups[key].transforms.append(transform)
        for owner in self._owners.values():
            for place, group in enumerate(owner.groups):
                group.depth = max(group.depth, owner.blocks_held_outside() + place)
            if len(owner.groups) == 1 and len(owner.groups[0].owners) == 1:
                owner.groups[0].member = self._members.get(owner.module)
        for group in groups.values():
            around = self._around.get(group.owners[0], ()) if group.table else ()
            group.depth = max([group.depth, *(each.blocks_held_outside() + len(each.groups) for each in around)])
        return list(groups.values())
