"""This package turns a valid resource into its Kubernetes objects. The same input always gives the same objects."""

from epd_operator.render.children import render
from epd_operator.render.key import key_secret
from epd_operator.render.names import Names
from epd_operator.render.templating import Object

__all__ = ["Names", "Object", "key_secret", "render"]
