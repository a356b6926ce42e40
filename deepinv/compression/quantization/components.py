"""Connected components, as of the tensors that additions join."""

from collections.abc import Collection, Hashable, Iterable
from typing import TypeVar

Member = TypeVar("Member", bound=Hashable)


def components(links: Iterable[Collection[Member]]) -> dict[Member, set[Member]]:
    """For each member of a link, all that are linked to it, directly or through others.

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
