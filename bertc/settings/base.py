"""The base class of all settings, which rejects unknown names, and shared field types."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    # Prediction uses only one section, so validators are built on first use.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def _parse_number(value: Any) -> Any:
    """Return a string as a float, because YAML parses `300e6` as a string."""
    return float(value) if isinstance(value, str) else value


Count = Annotated[int, BeforeValidator(_parse_number), Field(gt=0)]
Proportion = Annotated[float, Field(ge=0, le=1)]
