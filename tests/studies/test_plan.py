from pathlib import Path

import pytest
import torch

from detlight.errors import UserError
from detlight.studies.launch import gpu_shares
from detlight.studies.plan import Survey, read_study, run_path
from detlight.studies.survey import survey
from detlight.studies.work import prepare_task
from detlight.training.fits import Inputs
from tests.training.support import resolved

HEAD = "base: configs/instant.yaml\nseeds: [0, 1]\n"


def study_of(folder, text, *flags):
    (folder / "study.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_study(folder / "study.yaml", ["--run_dir", str(folder / "runs"), *flags])


@pytest.mark.parametrize("file", sorted(Path("configs/studies").glob("*.yaml")), ids=str)
def test_shipped_studies_resolve(file):
    study = read_study(file)
    assert len(study.variants) > 1
    assert len(study.seeds) > 1
    for variant in study.variants:
        switches = {"model.postprocess": variant.switches}
        assert resolved([*study.base, *variant.layers, switches], check_paths=False)["data"]["val"]


def test_flags_beat_the_file_and_variants_beat_flags(tmp_path):
    text = HEAD + "common: {trainer.max_epochs: 6, data.batch_size: 2}\nvariants:\n  a:\n  lr 0.1: {data.batch_size: 8}"
    tasks = study_of(tmp_path, text, "--data.batch_size", "3", "--seeds", "[5]").tasks()
    configs = {task.variant: resolved(task.layers) for task in tasks}
    assert {name: config["data"]["batch_size"] for name, config in configs.items()} == {"a": 3, "lr 0.1": 8}
    assert {(config["trainer"]["max_epochs"], config["seed_everything"]) for config in configs.values()} == {(6, 5)}
    assert configs["a"]["model"] == resolved()["model"]


def test_a_sweep_gives_a_variant_for_each_value_and_its_test_time_variants_follow(tmp_path):
    text = HEAD + "variants:\n  KL: {model.head.box_loss: {class_path: KLLoss, weight: {sweep: [0.5, 2]}}}\n"
    study = study_of(tmp_path, text + "  voted: {from: KL, test: {voting: true, voting_sigma: {sweep: [0.01, 0.1]}}}")
    tasks = study.tasks()[:2]
    assert [task.variant for task in tasks] == ["KL, weight 0.5", "KL, weight 2"]
    assert [resolved(task.layers)["model"]["head"]["box_loss"]["weight"] for task in tasks] == [0.5, 2]
    assert [switches["voting_sigma"] for switches in tasks[1].tests.values()] == [0.01, 0.1]
    assert study.variants[-1].name == "voted, weight 2, voting_sigma 0.1"


def test_a_file_saved_on_windows_is_the_same_study(tmp_path):
    text = HEAD + "variants:\n  größer: {}\n"
    assert study_of(tmp_path, text.replace("\n", "\r\n").encode("utf-8-sig")) == study_of(tmp_path, text)


@pytest.mark.parametrize("name", ["../../up", "/", "KL + voting", "comparison", "损" * 200, "."])
def test_a_name_gives_one_plain_folder(name):
    folder, seed = run_path(name, 3).parts
    assert seed == "seed-3"
    assert folder.replace("-", "").isalnum()
    assert folder != "comparison"
    assert len(folder.encode()) < 255


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer: {max_epochs: 1}", "is not a study"),
        (HEAD + "varients: {a: {}}", "Did you mean 'variants'"),
        (HEAD + "variants: [a, b]", "expected lines of `name"),
        (HEAD + "variants: {a: {}, a: {}}", "given twice"),
        (HEAD + "variants: {no: {}}", "in quotes"),
        (HEAD + "variants: {a+b: {}, A-b: {}}", "would share a folder"),
        (HEAD + "variants: {a: GIoULoss}", "expected keys"),
        (HEAD + "variants: {a: {seed_everything: 3}}", "use the study's own `seeds`"),
        (HEAD + "variants: {KL: {}, b: {from: KLL, test: {}}}", "Did you mean 'KL'"),
        (HEAD + "variants: {a: {}, b: {test: {voting: true}}}", "just two keys"),
        (HEAD + "variants: {a: {}}\ntest_angles: [ten]", "list of degrees"),
        ("base: configs/instant.yaml\nseeds: 3\nvariants: {a: {}}", "seeds: expected a list"),
        ("base: configs/instant.yaml\nseeds: [1, 1]\nvariants: {a: {}}", "repeats a seed"),
        (HEAD + "variants: {a: {}, b: {model.head.box_loss: GIOULoss}}", "variant 'b'.*Did you mean 'GIoULoss'"),
        (HEAD + "variants: {a: {}, b: {from: a, test: {votng: true}}}", "variant 'b'.*Did you mean 'voting'"),
        (HEAD + "variants: {a: {}, b: {from: a, test: {voting: true}}}", "variant 'b'.*needs variances"),
        (HEAD + "variants: {a: {}, b: {from: a, test: {tile: yes}}}", "variant 'b': tile: "),
        (HEAD + "variants: {a: {data.val: null}}", "needs data.val"),
        (HEAD + "variants: {a: {trainer.num_nodes: 2}}", "stays on one node"),
    ],
)
def test_mistakes_show_before_any_training(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        survey(study_of(tmp_path, text))
    assert not (tmp_path / "runs").exists()


def test_each_job_gets_its_own_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,9")
    assert gpu_shares(Survey([], [], {}, devices=1, gpus=5), None) == ["4", "5", "6", "7", "9"]
    assert gpu_shares(Survey([], [], {}, devices=2, gpus=5), 3) == ["4,5", "6,7", "4,5"]
    assert gpu_shares(Survey([], [], {}, devices=1, gpus=0), 2) == [None, None]
    with pytest.raises(UserError, match="only 5 GPUs"):
        gpu_shares(Survey([], [], {}, devices=8, gpus=5), None)


def test_variants_share_initial_weights_and_batches_and_seeds_do_not(tmp_path):
    text = HEAD + "variants:\n  a: {}\n  KL: {model.head.box_loss: KLLoss}\n  RPN: {model.rpn.box_loss: KLLoss}"
    starts = []
    for task in study_of(tmp_path, text).tasks()[:4]:
        (fit,) = prepare_task(task, Inputs()).values()
        torch.manual_seed(task.seed)
        data, state = fit.build_data(), fit.build_module().detector.state_dict()
        data.setup()
        weights = {key: value for key, value in state.items() if "log_variances" not in key}
        starts.append(weights | {"images": next(iter(data.train_dataloader())).images})
    for other in starts[1:3]:
        torch.testing.assert_close(other, starts[0], rtol=0, atol=0)
    for key in ("images", "head.classifier.weight"):
        assert not torch.equal(starts[3][key], starts[0][key])
