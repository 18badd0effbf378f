"""These names live in `models.spec`."""

from secure_dbfed.models.spec import CUSTOM, AdaptationSpec, ImageSpec, ModelSpec, encoding_digest

__all__ = ["CUSTOM", "AdaptationSpec", "ImageSpec", "ModelSpec", "encoding_digest"]
