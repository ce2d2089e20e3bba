"""Pins the public names, keywords and flags. Released ones may be added to, but never changed."""

import dataclasses
import inspect
from pathlib import Path

import typer

import ascendjax as aj
from ascendjax._src.cli.app import app

# Users read these and never build them, so their fields are pinned and their constructors are not.
RESULTS = {"Comparison", "Finding", "Mismatch", "Outcome", "Report", "aclnn.Executor"}


def public_objects():
    found = {}
    for name in aj.__all__:
        member = getattr(aj, name)
        if inspect.ismodule(member):
            found |= {f"{name}.{inner}": getattr(member, inner) for inner in member.__all__}
        else:
            found[name] = member
    return found


def signature(function):
    full = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in full.parameters.values()]
    return full.replace(parameters=bare, return_annotation=full.empty)


def surface():
    for name, member in sorted(public_objects().items()):
        if name in RESULTS:
            fields = (field.name for field in dataclasses.fields(member))
            yield from (f"{name}.{field}" for field in fields if not field.startswith("_"))
        elif member is aj.AscendWarning:  # A plain exception class has no signature.
            yield name
        else:
            yield f"{name}{signature(member)}"
        for inner in sorted(vars(member)) if inspect.isclass(member) else ():
            attribute = getattr(member, inner)
            if not inner.startswith("_") and (
                callable(attribute) or isinstance(attribute, property)
            ):
                yield f"{name}.{inner}{signature(attribute) if callable(attribute) else ''}"
    for name, command in typer.main.get_command(app).commands.items():
        flags = [flag for p in command.params for flag in (*p.opts, *p.secondary_opts)]
        yield f"ascendjax {name} {' '.join(flags)}"


def test_the_public_surface_is_as_listed():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()
