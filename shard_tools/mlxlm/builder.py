"""Building a lazy model with mlx-lm's own loader, from weights that we hand it."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import mlx.nn as nn

from ..errors import ShardError
from .corrections import correct, fit_parameters
from .imports import utils
from .modules import Weights
from .settings import Config, family_of, misread_keys, text_of, translate
from .weights import OWN_HEAD, sanitized

_UNFIT = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, NotImplementedError)


def model_classes(config: Config, folder: Path, trust_remote_code: bool) -> tuple[Any, Any]:
    if file := config.get("model_file"):
        if not trust_remote_code:
            raise ShardError(
                f"This model runs its own code ({file}). Read it, and if you trust it, "
                "pass --trust-remote-code."
            )
        spec = importlib.util.spec_from_file_location("custom_model", folder / file)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.Model, module.ModelArgs
    try:
        return utils._get_classes(translate(config))
    except (ValueError, AttributeError, TypeError) as error:
        raise ShardError(
            f"mlx-lm has no architecture called {config['model_type']!r}. "
            "A newer mlx-lm and mep may have it."
        ) from error


def build(
    classes: tuple[Any, Any],
    config: Config,
    weights: Weights,
    sanitize: bool,
    method: str | None = None,
    context: int | None = None,
) -> tuple[nn.Module, Config]:
    """The model that `config` describes, and that config with mlx-lm's word on its quantisation.

    `method` names the publisher's quantisation, for the message if it can't be read.
    """
    family, translated = family_of(config), translate(config)
    # Some trainers give a tied model a head of its own. transformers uses it, and mlx-lm drops it.
    tied, head = text_of(translated).get("tie_word_embeddings"), "lm_head.weight"
    if untied := bool(family and tied and any(name.endswith(head) for name in weights)):
        translated["tie_word_embeddings"] = text_of(translated)["tie_word_embeddings"] = False

    def make(args: Any) -> nn.Module:
        model = classes[0](args)
        load = model.load_weights

        def load_all(pairs: list[Any], strict: bool) -> None:
            fit_parameters(model, translated, dict(pairs))
            load(pairs, strict=True)

        # The loader finds no weight files, so its two calls on the model are redirected.
        model.sanitize = lambda _: (
            sanitized(model, family, dict(weights)) if sanitize else dict(weights)
        )
        model.load_weights = load_all
        return model

    with tempfile.TemporaryDirectory() as empty:
        (Path(empty) / "config.json").write_text("{}")
        try:
            model, built = utils.load_model(
                Path(empty),
                lazy=True,
                strict=False,
                model_config=translated | {"model_file": None},
                get_model_classes=lambda config: (make, classes[1]),
            )
            corrected = correct(model, config, context)
        except _UNFIT as error:
            cause = " ".join(str(error).split())[:200]
            way_out = "Check that the files are complete and belong together."
            if method:
                way_out = f"It may not read {method} for this family: use the unquantised version."
            raise ShardError(
                f"mlx-lm can't build this {config['model_type']} model from its config and "
                f"weights ({cause}). {way_out}"
            ) from error
    del vars(model)["sanitize"], vars(model)["load_weights"]
    object.__setattr__(model, "_mep_corrected", corrected + [OWN_HEAD] * untied)
    return model, config | {
        k: built[k] for k in ("quantization", "quantization_config") if k in built
    }


def misreadings(model: nn.Module, config: Config) -> list[str]:
    """In which ways mlx-lm alone would have computed another model than `build` gave."""
    return misread_keys(config) + model._mep_corrected
