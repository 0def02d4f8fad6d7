"""This package defines the resource's fields, with their types, defaults and descriptions, which make the CRD."""
