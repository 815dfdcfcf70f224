import pytest
from vision import seeing


@pytest.fixture(scope="session")
def vision_models(tmp_path_factory):
    return {kind: seeing.save_model(tmp_path_factory.mktemp(kind), kind) for kind in seeing.KINDS}


@pytest.fixture(params=["idefics3", "qwen2_5_vl"])
def vision_model(request, vision_models):
    """One of each way to see. SmolVLM's type differs from Idefics3's only in name."""
    return vision_models[request.param]
