"""Typed values of settings. A plan stores each as plain JSON in `Setting.wanted`."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, TypedDict, Unpack

import msgspec
from msgspec import Struct

from partitioner.model.finding import CannotRun, make_error
from partitioner.model.setting import Phase, Resource, Setting


class SettingValue(Struct, frozen=True):
    """A value that is stored as a JSON object. Use lists, not tuples: it must equal its copy in the journal."""

    KIND: ClassVar[str]


class ScalarKind[V](Struct, frozen=True):
    """The name and the value type of a kind whose value is not a JSON object."""

    name: str
    value_type: type[V]


class SettingOptions(TypedDict, total=False):
    phase: Phase
    required: bool
    enforced: bool
    vm: str | None


def make_setting(
    value: SettingValue, key: str, reason: str, resource: Resource, **options: Unpack[SettingOptions]
) -> Setting:
    return Setting(value.KIND, key, msgspec.to_builtins(value), reason, resource, **options)


def make_scalar_setting[V](
    kind: ScalarKind[V], key: str, value: V, reason: str, resource: Resource, **options: Unpack[SettingOptions]
) -> Setting:
    return Setting(kind.name, key, msgspec.to_builtins(value), reason, resource, **options)


def find_settings[V: SettingValue](settings: Iterable[Setting], value_type: type[V]) -> Iterator[tuple[Setting, V]]:
    """Yield each of `settings` whose kind is that of `value_type`, with its decoded value."""
    return find_scalar_settings(settings, ScalarKind(value_type.KIND, value_type))


def find_scalar_settings[V](settings: Iterable[Setting], kind: ScalarKind[V]) -> Iterator[tuple[Setting, V]]:
    """Yield each of `settings` that is of `kind`, with its decoded value."""
    return ((setting, decode_value(setting, kind.value_type)) for setting in settings if setting.kind == kind.name)


def decode_value[V](setting: Setting, value_type: type[V]) -> V:
    return decode_stored_value(setting.wanted, value_type, f"the planned value of {setting.key}")


def decode_stored_value[V](data: Any, value_type: type[V], subject: str) -> V:
    """Convert JSON `data` to `value_type`, or raise `state-unreadable` with `subject` as the name of the value."""
    try:
        return msgspec.convert(data, value_type)
    except msgspec.ValidationError as exception:
        remedy = "use the version of rtpart that applied this plan, or a later one"
        raise CannotRun(make_error("state-unreadable", f"{subject} is invalid: {exception}", remedy)) from None
