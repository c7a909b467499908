"""The references of file and message formats, from the JSON schemas of their pydantic models."""

import json

from tools.reference.markdown import format_table

TYPE_NAMES = {"string": "text", "boolean": "true or false", "object": "mapping", "array": "list"}
BOUND_SYMBOLS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def format_models(models, mode):
    """Return Markdown blocks with a table of keys for each of `models` and for each model that they contain.

    `mode` is "validation" for files that users write, and "serialization" for what Clapboard writes.
    """
    schemas = {}
    for model in models:
        schema = model.model_json_schema(mode=mode)
        definitions = schema.pop("$defs", {})
        _collect_schemas(model.__name__, schema, definitions, schemas)
    blocks = []
    for name, schema in schemas.items():
        if "properties" not in schema:
            blocks += [f"## {name}", schema.get("description"), f"Values: {_format_type(schema)}."]
            continue
        rows = [
            (
                f"`{key}`",
                _format_type(field),
                "required" if key in schema.get("required", ()) else _format_default(field),
                field.get("description", ""),
            )
            for key, field in schema["properties"].items()
        ]
        blocks += [f"## {name}", schema.get("description"), format_table(("Key", "Type", "Default", "Meaning"), rows)]
    return blocks


def _collect_schemas(name, schema, definitions, schemas):
    """Add `schema` to `schemas`, followed by the `definitions` that it refers to, in order of first use."""
    if name in schemas:
        assert schemas[name] == schema, f"two models are named {name}: rename one"
        return
    schemas[name] = schema
    for reference in _iter_references(schema):
        _collect_schemas(reference, definitions[reference], definitions, schemas)


def _iter_references(value):
    if isinstance(value, dict):
        if "$ref" in value:
            yield value["$ref"].rpartition("/")[2]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _iter_references(item)


def _format_type(schema):
    """Describe the values that the JSON `schema` accepts, with a link for each model."""
    if "$ref" in schema:
        name = next(_iter_references(schema))
        return f"[{name}](#{name.lower()})"
    if choices := schema.get("enum", [schema["const"]] if "const" in schema else []):
        return ", ".join(f"`{choice}`" for choice in choices)
    if alternatives := schema.get("anyOf", schema.get("oneOf")):
        return " or ".join(dict.fromkeys(_format_type(item) for item in alternatives if item.get("type") != "null"))
    type_name = TYPE_NAMES.get(schema.get("type"), schema.get("type", "any"))
    if element := next((schema[key] for key in ("items", "additionalProperties") if schema.get(key)), None):
        return f"{type_name} of {_format_type(element)}" if isinstance(element, dict) else type_name
    bounds = [f"{symbol} {schema[key]:g}" for key, symbol in BOUND_SYMBOLS.items() if key in schema]
    return f"{type_name} {', '.join(bounds)}".strip()


def _format_default(field):
    default = field.get("default")
    return "" if default in (None, "") or isinstance(default, dict) or default == [] else f"`{json.dumps(default)}`"
