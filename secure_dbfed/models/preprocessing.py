"""How a transformers model wants its pixels, as its image processor says."""

from typing import Any

import numpy as np

from secure_dbfed.errors import InputError
from secure_dbfed.models.backbone import import_transformers
from secure_dbfed.models.pretrained import file_if_any


def preprocessing_of(source: str, config: Any) -> dict[str, Any]:
    """As fields of a `BackboneSpec`. The library supplies what the file leaves to defaults."""
    # From version 5 on, a model that also takes text has only the second.
    names = "preprocessor_config.json", "processor_config.json"
    file = next(filter(None, (file_if_any(source, name) for name in names)), None)
    if file is None:
        raise InputError(f"{source} has no {' or '.join(names)}, which says how to scale pixels.")
    try:
        processor = import_transformers().AutoImageProcessor.from_pretrained(
            file.parent, config=config, trust_remote_code=False, local_files_only=True
        )
    except (OSError, ValueError, TypeError, KeyError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"Cannot use the image processor in {file}: {reason}") from error

    def stated(name: str) -> Any:
        return getattr(processor, name, None)

    mean, deviation = np.zeros(3), np.ones(3)
    if stated("do_normalize"):
        mean, deviation = mean + processor.image_mean, deviation * processor.image_std
    if stated("do_rescale") and stated("rescale_offset"):  # this and the next are EfficientNet's
        mean += 1
    if stated("include_top"):
        deviation *= processor.image_std
    white = round(255 * processor.rescale_factor, 9) if stated("do_rescale") else 255
    return {
        "mean": (mean / white).tolist(),
        "deviation": (deviation / white).tolist(),
        "bgr": bool(stated("do_flip_channel_order")),
    }
