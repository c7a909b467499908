"""The base class of the messages that are sent as JSON in a std_msgs/String."""

import json
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict

# What malformed JSON can raise while it is decoded and validated. pydantic's ValidationError is a ValueError.
PARSE_ERRORS = (ValueError, TypeError, KeyError, OverflowError, RecursionError)

# These accept any JSON value that `str` or `int` converts, which is more than pydantic's own coercion does.
CoercedStr = Annotated[str, BeforeValidator(lambda value: str(value))]
CoercedInt = Annotated[int, BeforeValidator(lambda value: int(value))]

MessageT = TypeVar("MessageT", bound="JsonMessage")


class JsonMessage(BaseModel):
    """An immutable message. Python code uses the field names; the JSON uses each field's alias, if it has one."""

    model_config = ConfigDict(frozen=True, populate_by_name=True, defer_build=True)

    def encode_json(self, ensure_ascii: bool = True) -> str:
        """Return the message as JSON text."""
        return json.dumps(self.model_dump(by_alias=True), ensure_ascii=ensure_ascii)

    @classmethod
    def validate_document(cls: type[MessageT], document: Any) -> MessageT:
        """Build a message from decoded JSON, ignoring unknown keys. Raises one of `PARSE_ERRORS` if it is malformed."""
        if not isinstance(document, dict):
            raise TypeError(f"expected a JSON object, got {type(document).__name__}")
        # The Python name of an aliased field is not a JSON key.
        python_names = {name for name, field in cls.model_fields.items() if field.validation_alias}
        return cls.model_validate({key: value for key, value in document.items() if key not in python_names})
