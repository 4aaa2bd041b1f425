import pytest
import torch
from helpers import network_for

import lookalike
from lookalike.config.effort import measure_speeds
from lookalike.networks.devices import choose_runtime
from lookalike.networks.distributed import init_process_group


def test_a_gpu_that_this_pytorch_was_not_built_for_is_named(monkeypatch):
    def no_kernel(*arguments, **keywords):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nFor debugging, …")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    monkeypatch.setattr(torch, "ones", no_kernel)
    for name in (None, "cuda"):
        with pytest.raises(lookalike.LookalikeError, match=r"GPU is sm_70.*built for sm_75, sm_90.*--device cpu"):
            choose_runtime(name)


@pytest.mark.parametrize("name", ["cuda:99", "gpu"])
def test_any_other_device_that_fails_gives_pytorchs_reason(name):
    with pytest.raises(lookalike.LookalikeError, match=r"cannot be used here: \w.*--device cpu") as refusal:
        choose_runtime(name)
    assert str(refusal.value.__cause__)[:20] in str(refusal.value)


def test_speeds_are_measured_on_as_many_images_as_fit():
    network = network_for({"views": {"image_size": 32}, "backbone": {"name": "test_resnet", "pretrained": False}})
    counts, room = [], [5]

    def limited(module, inputs):
        counts.append(len(inputs[0]))
        if module.training and counts[-1] > room[0]:
            raise torch.OutOfMemoryError

    network.trainable.register_forward_pre_hook(limited)
    assert measure_speeds(network, choose_runtime("cpu", "float32"), training=True).training > 0
    assert list(dict.fromkeys(counts)) == [16, 8, 4]
    room[0] = 0
    with pytest.raises(lookalike.LookalikeError, match="Even one image"):
        measure_speeds(network, choose_runtime("cpu", "float32"), training=True)


def test_a_callers_process_group_for_gpus_alone_is_refused(monkeypatch):
    for name, answer in {
        "is_torchelastic_launched": True,
        "is_initialized": True,
        "get_backend_config": "cuda:nccl",
    }.items():
        monkeypatch.setattr(torch.distributed, name, lambda answer=answer: answer)
    with pytest.raises(lookalike.LookalikeError, match="cpu:gloo,cuda:nccl"), init_process_group(None):
        pass


def tf32_is_allowed():
    cudnn = torch.backends.cudnn
    return cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32


def test_no_pass_allows_tf32_and_the_callers_choice_stays(table, pictures, tmp_path):
    seen = set()

    def watch(module, inputs, output):
        if isinstance(module, torch.nn.Conv2d) and len(output) > 1 and not output.is_meta:
            seen.add(tf32_is_allowed())
            if output.requires_grad:
                output.register_hook(lambda gradient: seen.add(tf32_is_allowed()))

    with torch.nn.modules.module.register_module_forward_hook(watch):
        options = {"backbone": "test_resnet", "pretrained": False, "image_size": 32, "steps": 2}
        model = lookalike.train(table, tmp_path, settings={"hardware.precision": "float32"}, **options)
        model.embed(pictures[:2])
        model.segment.train(steps=2, settings={"width": 2})
    assert seen == {False}
    assert tf32_is_allowed()
