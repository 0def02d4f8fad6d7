"""Reads files of Kubernetes objects as kubectl does, remembering each field's line, and writes them."""

from epd_operator.documents.reading import Document, Source, read_source
from epd_operator.documents.writing import dump_documents

__all__ = ["Document", "Source", "dump_documents", "read_source"]
