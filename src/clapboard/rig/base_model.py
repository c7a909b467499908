"""The base model and shared field types for the YAML files that users write."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, model_validator

from clapboard.common.files.user_files import build_validation_error
from clapboard.errors import format_choices


def _validate_topic_name(name: str) -> str:
    name = name.strip()
    if not name or re.search(r"[\s\"'“”‘’]", name):
        raise ValueError(f"{name!r} is not a topic name. Remove spaces and curly quotes, as in /joint_states")
    return name


TopicName = Annotated[str, AfterValidator(_validate_topic_name)]


class ConfigSection(BaseModel):
    """An immutable model that rejects unknown keys, so that a misspelled key never falls back to a default."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        populate_by_name=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, data: Any) -> Any:
        """Reject an unknown key, naming the closest known one, and drop keys whose value is null."""
        if not isinstance(data, dict):
            return data
        known_keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data:
            if key not in known_keys and key not in cls.model_fields:
                raise build_validation_error(f"unknown key. {format_choices(str(key), known_keys, 'keys')}", str(key))
        # A key whose entries are all commented out parses as null, and should take its default.
        return {key: value for key, value in data.items() if value is not None}
