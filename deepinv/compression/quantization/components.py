"""The connected components of a graph, such as the sets of tensors that additions join."""

from collections.abc import Collection, Hashable, Iterable
from typing import TypeVar

Member = TypeVar("Member", bound=Hashable)


def components(links: Iterable[Collection[Member]]) -> dict[Member, set[Member]]:
    """The connected component of each member. A link is a collection of members that are joined.

    >>> sorted(components(["ab", "cd", "be"])["a"])
    ['a', 'b', 'e']
    """
    component_of: dict[Member, set[Member]] = {}
    for link in links:
        component = set(link)
        for member in link:
            component.update(component_of.get(member, ()))
        component_of.update(dict.fromkeys(component, component))
    return component_of
