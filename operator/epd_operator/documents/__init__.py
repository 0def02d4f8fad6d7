"""This package reads files of Kubernetes objects as kubectl does, keeping each field's line, and writes them."""

from epd_operator.documents.reading import Document, Source, read_source
from epd_operator.documents.scalars import dump_documents

__all__ = ["Document", "Source", "dump_documents", "read_source"]
