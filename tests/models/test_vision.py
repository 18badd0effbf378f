import pytest
import torch
import torchvision
from safetensors.torch import save_file

from secure_dbfed import InputError
from secure_dbfed.models.pretrained import load_backbone
from secure_dbfed.models.vision import resnet_backbone


@pytest.mark.parametrize("name", ["resnet18", "resnet34"])
def test_resnets_compute_what_torchvision_does(name, tmp_path):
    torch.manual_seed(0)
    reference = getattr(torchvision.models, name)()
    reference(torch.randn(4, 3, 32, 32))  # moves BatchNorm's statistics off their start
    save_file(reference.state_dict(), tmp_path / "weights.safetensors")
    reference.fc = torch.nn.Identity()
    backbone = resnet_backbone(name, "locked")
    load_backbone(backbone, name, str(tmp_path / "weights.safetensors"))

    pixels = torch.rand(2, 3, 40, 40)
    standardise = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    expected = reference.eval()(standardise(pixels))
    assert torch.allclose(backbone.train()(pixels), expected, rtol=1e-4, atol=1e-4)


def test_weights_that_do_not_fit_are_refused(tmp_path):
    backbone = resnet_backbone("resnet18", "locked")
    save_file({"conv1.weight": torch.zeros(3)}, tmp_path / "other.safetensors")
    torch.save(backbone.state_dict(), tmp_path / "pickled.pt")
    for file, cause in [
        ("other.safetensors", "not those of a resnet18"),
        ("pickled.pt", "must be a .safetensors file"),
        ("absent.safetensors", "Cannot read weights"),
    ]:
        with pytest.raises(InputError, match=cause):
            load_backbone(backbone, "resnet18", str(tmp_path / file))
