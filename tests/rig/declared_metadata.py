"""Prints, as JSON, the placeholder metadata that each model in vLLM's registry declares.

It imports every model, so run it in a process of its own. A data parser cannot be made without a model's files, so
the classes are found through the names that the functions which make them refer to.
"""

import inspect
import json
from pathlib import Path

import vllm
from vllm.model_executor.models.registry import ModelRegistry
from vllm.multimodal.parse import MultiModalDataParser
from vllm.multimodal.processing import BaseProcessingInfo


def classes_made_by(function, base):
    named = (function.__globals__.get(name) for name in function.__code__.co_names)
    classes = [one for one in named if inspect.isclass(one) and issubclass(one, base)]
    assert classes, f"cannot tell which {base.__name__} {function.__qualname__} makes"
    return classes


def parsers_of(model):
    if not (factory := getattr(model, "_processor_factory", None)):
        return []
    infos = [factory.info] if inspect.isclass(factory.info) else classes_made_by(factory.info, BaseProcessingInfo)
    return [parser for info in infos for parser in classes_made_by(info.get_data_parser, MultiModalDataParser)]


def source_of(module):
    path = Path(vllm.__file__).parent.parent.joinpath(*module.split("."))
    return "".join(file.read_text() for file in (path.rglob("*.py") if path.is_dir() else [path.with_suffix(".py")]))


def survey():
    declared, unloadable, inheritable = [], {}, {"embedding_fields"}
    for name, registered in ModelRegistry.models.items():
        try:
            model = registered.load_model_cls()
        except (ImportError, AttributeError, NotImplementedError):  # it needs a GPU or an optional package
            unloadable[name] = source_of(registered.module_name)
            continue
        for parser in parsers_of(model):
            for modality in parser.embedding_fields:
                if fields := parser.placeholder_metadata_fields(modality):
                    declared.append([name, modality, sorted(fields)])
                    inheritable |= {parser.__name__, model._processor_factory.info.__name__, model.__name__}
    unknown = [name for name, source in unloadable.items() if any(word in source for word in inheritable)]
    return {"declared": declared, "unknown": unknown}


if __name__ == "__main__":
    print(json.dumps(survey()))
