"""The type of the podTemplate fields."""

from typing import Annotated, Any

from pydantic import WithJsonSchema

# Free-form in the CRD, where the pod's schema would take a megabyte.
PodTemplate = Annotated[
    dict[str, Any], WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})
]
