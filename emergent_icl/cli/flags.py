"""Parses a command line with absl: the command's own flags, and one for each setting."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from absl import flags

from emergent_icl.errors import UserError, require, suggestion

REQUIRED = object()
_HELP = ("--help", "-h", "--helpfull")
_DEFINE: dict[type, Any] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    list: flags.DEFINE_multi_string,
}


@dataclasses.dataclass(frozen=True)
class Invocation:
    """A parsed command line.

    Attributes:
      command: Its first word.
      flags: The command's own flags.
      overrides: The --config.KEY flags that were given.
      config: The config with those applied, for the commands that take one.
      rest: What follows `--`.
    """

    command: str
    flags: flags.FlagValues
    overrides: dict[str, Any]
    config: Any
    rest: list[str]


@dataclasses.dataclass(frozen=True)
class Command:
    """`flags` maps each name to its default, whose type is the flag's, and its help."""

    run: Callable[[Invocation], None]
    flags: Mapping[str, tuple[Any, str]]


def parse(commands: Mapping[str, Command], arguments: Sequence[str]) -> Invocation:
    name, *own = arguments
    require(name in commands, f"There is no command {name!r}. Choose from: {', '.join(commands)}.")
    own, rest = _halves(own)
    require(name == "launch" or not rest, f"{name} takes nothing after --.")
    values = _own_flags(commands[name])
    others = _read(values, own)
    for word in (word for word in others if word.startswith("-") and not word[1:2].isdigit()):
        flag = word.lstrip("-").partition("=")[0]
        is_override = "config" in values and flag.startswith(("config.", "noconfig."))
        require(is_override, f"{name} has no flag --{flag}.{suggestion(flag, values)}")
    for flag, (default, text) in commands[name].flags.items():
        require(default is not REQUIRED or values[flag].value, f"{name} needs --{flag}: {text}.")
    config = _config(values)
    overrides: dict[str, Any] = {}
    if config is not None:
        from emergent_icl import settings

        overrides, others = _overrides(config, others)
        config = settings.changed(config, overrides)
    require(not others, f"Unexpected argument {' '.join(others)}. Flags look like --name=value.")
    return Invocation(name, values, overrides, config, rest)


def requested_help(commands: Mapping[str, Command], arguments: Sequence[str]) -> str:
    """Returns the help that a command line asks for, if it does."""
    own, _ = _halves(arguments)
    if own and own[0] != "help" and not set(own) & set(_HELP):
        return ""
    name = next((word for word in own[:2] if word in commands), "")
    if not name:
        lines = [f"  {name:10}{command.run.__doc__}" for name, command in commands.items()]
        usage = "usage: emergent-icl COMMAND [--flag=value ...]"
        return "\n".join([usage, "", *lines, "", "emergent-icl COMMAND --help lists its flags."])
    values = _own_flags(commands[name])
    text = f"emergent-icl {name}: {commands[name].run.__doc__}\n\n{_listed(values)}"
    if "config" not in values:
        return text
    _read(values, [word for word in own if word not in _HELP])
    values["config"].value = values.config or "quick"
    listed = _listed(_setting_flags(_config(values)))
    return f"{text}\n\nSettings, with their values in {values.config}:\n\n{listed}"


def _halves(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    return list(arguments[:cut]), list(arguments[cut + 1 :])


def _own_flags(command: Command) -> flags.FlagValues:
    values = flags.FlagValues()
    for name, (default, text) in command.flags.items():
        if default is REQUIRED:
            default, text = None, f"{text} (required)"
        _DEFINE.get(type(default), flags.DEFINE_string)(name, default, text, flag_values=values)
    return values


def _read(values: flags.FlagValues, arguments: Sequence[str]) -> list[str]:
    """Returns the arguments that are none of these flags."""
    try:
        return values(["emergent-icl", *arguments], known_only=True)[1:]
    except flags.Error as error:
        raise UserError(str(error)) from None


def _listed(values: flags.FlagValues) -> str:
    return values.get_help(include_special_flags=False).strip().partition("\n")[2]


def _config(values: flags.FlagValues) -> Any:
    """Runs the plugins, which may declare settings, and then reads the config if there is one."""
    if "config" not in values and not ("plugin" in values and values.plugin):
        return None
    from emergent_icl.training import configs

    return configs.load(values.plugin, values.config if "config" in values else None)


def _setting_flags(config: Any) -> flags.FlagValues:
    from emergent_icl import settings

    values = flags.FlagValues()
    for key, value in settings.flatten(config).items():
        define: Any = flags.DEFINE_bool if isinstance(value, bool) else flags.DEFINE_string
        shown = value if isinstance(value, bool) else str(value)
        define(f"config.{key}", shown, settings.SETTINGS[key].description, flag_values=values)
    return values


def _overrides(config: Any, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Reads the --config.KEY flags, and returns them with what is left."""
    from emergent_icl import settings
    from emergent_icl.settings import parsing

    values = _setting_flags(config)
    others = _read(values, arguments)
    for word in (word for word in others if word.startswith("-")):
        settings.require_setting(word.partition("=")[0].partition(".")[2])
    given = {name.partition(".")[2]: values[name].value for name in values if values[name].present}
    return {key: parsing.value_of(key, str(text)) for key, text in given.items()}, others
