"""The resource's fields, with their types, defaults and descriptions. The CRD is made from these models."""
