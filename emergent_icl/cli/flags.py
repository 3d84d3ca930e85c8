"""Parses a command line with absl: the command's own flags, and one for each setting.

Settings are imported only by commands that take a config, so that the others start quickly.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from absl import flags
from absl.flags import FlagValues

from emergent_icl.errors import UserError, require, suggestion

if TYPE_CHECKING:
    from ml_collections import ConfigDict

REQUIRED = object()  # The default of a flag that must be given.
_HELP = {"--help", "-h", "--helpfull"}
_DEFINE: dict[type, Callable[..., object]] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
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
    flags: FlagValues
    overrides: dict[str, Any]
    config: Any
    rest: list[str]


@dataclasses.dataclass(frozen=True)
class Command:
    """One of the program's commands.

    Attributes:
      run: Does the work. Its docstring is the command's help.
      flags: Maps each name to its default, whose type is the flag's, and its help.
      prepare: Is given the command's flags before any of the user's files run.
    """

    run: Callable[[Invocation], None]
    flags: Mapping[str, tuple[Any, str]]
    prepare: Callable[[FlagValues], None] = lambda given: None


class Help(Exception):
    """The command line asks for this text, and for nothing to be run."""


def parse(commands: Mapping[str, Command], arguments: Sequence[str]) -> Invocation:
    """Parses a command line, after running the files that its --plugin and --config name.

    Args:
      commands: The commands, by name.
      arguments: The words after the program's name.

    Returns:
      The command to run, with its flags and its config.

    Raises:
      Help: The command line asks for help.
      UserError: It is malformed.
    """
    name, *words = arguments or ["help"]
    if name in ("help", *_HELP):
        if not words or words[0] not in commands:
            raise Help(_usage(commands))
        name = words[0]
        words = [*words[1:], "--help"]
    require(name in commands, f"There is no command {name!r}. Choose from: {', '.join(commands)}.")
    command = commands[name]
    command_flags = _command_flags(command)
    try:
        words = command_flags([name, *words], known_only=True)
        command.prepare(command_flags)
        config = _load_config(command_flags)
        setting_flags = _setting_flags(config)
        rest = setting_flags(words)[1:]
    except flags.UnrecognizedFlagError as error:
        if error.flagvalue in _HELP:
            text = f"emergent-icl {name}: {command.run.__doc__}\n\n{_listed(command_flags)}"
            if config is not None:
                recipe = command_flags.config or "quick"
                text += f"\n\nSettings, as in {recipe}:\n\n{_listed(setting_flags)}"
            raise Help(text) from None
        flag = error.flagname
        if config is not None and flag.startswith(("config.", "noconfig.")):
            from emergent_icl import settings

            settings.require_setting(flag.partition(".")[2])
        raise UserError(f"{name} has no flag --{flag}.{suggestion(flag, command_flags)}") from None
    except flags.Error as error:
        raise UserError(str(error)) from None

    for flag, (default, text) in command.flags.items():
        is_missing = default is REQUIRED and not command_flags[flag].value
        require(not is_missing, f"{name} needs --{flag}: {text}.")
    if rest and name != "launch":
        raise UserError(f"Unexpected argument {' '.join(rest)}. Flags look like --name=value.")
    overrides = {}
    if config is not None:
        from emergent_icl import settings
        from emergent_icl.settings import parsing

        for flag in setting_flags:
            if setting_flags[flag].present:
                key = flag.removeprefix("config.")
                overrides[key] = parsing.value_of(key, str(setting_flags[flag].value))
        config = settings.changed(config, overrides)
    return Invocation(name, command_flags, overrides, config, rest)


def _usage(commands: Mapping[str, Command]) -> str:
    lines = [f"  {name:10}{command.run.__doc__}" for name, command in commands.items()]
    usage = "usage: emergent-icl COMMAND [--flag=value ...]"
    return "\n".join([usage, "", *lines, "", "COMMAND --help lists its flags."])


def _listed(values: FlagValues) -> str:
    """Returns absl's help for some flags, without its heading."""
    return values.get_help(include_special_flags=False).strip().partition("\n")[2]


def _command_flags(command: Command) -> FlagValues:
    values = FlagValues()
    for flag, (default, text) in command.flags.items():
        if default is REQUIRED:
            flags.DEFINE_string(flag, None, f"{text} (required)", flag_values=values)
        else:
            define = _DEFINE.get(type(default), flags.DEFINE_string)
            define(flag, default, text, flag_values=values)
    return values


def _load_config(command_flags: FlagValues) -> "ConfigDict | None":
    """Runs the plugins, which may declare settings, and returns the config if there is one."""
    has_plugins = "plugin" in command_flags and command_flags.plugin
    if "config" not in command_flags and not has_plugins:
        return None
    from emergent_icl.training import configs

    # Without --config, `--help` lists the settings of `quick`.
    name = (command_flags.config or "quick") if "config" in command_flags else None
    return configs.load(command_flags.plugin, name)


def _setting_flags(config: "ConfigDict | None") -> FlagValues:
    values = FlagValues()
    if config is None:
        return values
    from emergent_icl import settings

    for key, value in settings.flatten(config).items():
        text = settings.SETTINGS[key].description
        if isinstance(value, bool):
            flags.DEFINE_bool(f"config.{key}", value, text, flag_values=values)
        else:
            flags.DEFINE_string(f"config.{key}", str(value), text, flag_values=values)
    return values
