import re
from pathlib import Path

import pytest

from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.data.errors import UserError
from contour_rl.policy.manifest import settle
from contour_rl.scripts import reference
from contour_rl.scripts.configs import PRESETS, load_config


def test_overrides_beat_the_file_which_beats_its_preset(tmp_path):
    text = "\ufeffpreset: tiny\r\nsteps: 010\r\n\r\nseed: 3\r\n"
    text += "learner:\r\n  vlim_rate: 1e-5  # low\r\neval_split: 2024\r\n"
    (tmp_path / "my run.yaml").write_bytes(text.encode())
    config = load_config(TrainRun, str(tmp_path / "my run.yaml"), ["seed=4", "cluster.address=none"])
    assert (config.steps, config.seed, config.learner.vlim_rate, config.eval_split) == (10, 4, 1e-5, "2024")
    assert config.learner.head_rate == load_config(TrainRun, "tiny").learner.head_rate
    assert config.cluster.address == "none"


CLEAN = "preset: tiny\nout: runs/café\nlearner:\n  vlim_rate: 1e-5\nmix:\n  refcoco+: 2\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\t\n").encode(),
        CLEAN.replace(": ", ":\t").encode(),
        CLEAN.replace("1e-5", "1.00E-05").rstrip().encode(),
        f"---\n{CLEAN}...\n".encode(),
        '{"preset": "tiny", "out": "runs/café", "learner.vlim_rate": 1e-5, "mix": {"refcoco+": 2}}'.encode(),
    ],
)
def test_a_config_as_editors_save_it_means_the_same(tmp_path, saved):
    (tmp_path / "run.yaml").write_bytes(saved)
    expected = load_config(TrainRun, "tiny", ["out=runs/café", "learner.vlim_rate=0.00001", "mix.refcoco+=2"])
    assert load_config(TrainRun, str(tmp_path / "run.yaml")) == expected
    assert expected.mix == {"refcoco+": 2}


def test_the_paper_preset_takes_the_papers_values_and_says_where_each_is_from():
    second, third = (load_config(kind, "paper", ["data=d"]) for kind in (SftRun, TrainRun))
    assert (second.architecture.contour.step_bound, third.scoring.epsilon) == (0.05, 0.05)
    assert (third.grpo.estimator, third.grpo.reference, third.rollout.engine) == ("shared", "no_lora", "auto")
    values = re.findall(r"^ +(?!out|model|data)\w+: [^#\s].*", (PRESETS / "paper.yaml").read_text(), re.MULTILINE)
    assert len(values) > 30
    assert [line for line in values if not re.search(r"# \[(paper|release|ours)]", line)] == []
    with pytest.raises(UserError, match="data is not set"):
        load_config(SftRun, "paper")


def test_a_preset_leaves_trained_parts_their_sizes_and_a_copy_of_it_is_a_config(tmp_path):
    assert settle("tiny", load_config(SftRun, "paper", ["data=d", "model=tiny"]).architecture).lora_rank == 8
    (tmp_path / "mine.yaml").write_text((PRESETS / "small.yaml").read_text())
    assert load_config(SftRun, str(tmp_path / "mine.yaml"), ["stage=1"]) == load_config(SftRun, "small", ["stage=1"])


def test_sizes_can_be_set_from_the_command_line():
    config = load_config(SftRun, "small", ["architecture.contour.stem=[8,16]"])
    assert (config.architecture.contour.stem, config.architecture.contour.channels) == ((8, 16), 48)


def test_the_stage_picks_the_presets_section():
    assert [load_config(SftRun, "tiny", [f"stage={stage}"]).model for stage in (1, 2)] == ["tiny-untrained", "tiny"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("setps=3", "unknown key setps: did you mean steps?"),
        ("rollout.engin=torch", "did you mean rollout.engine?"),
        ("temperature=1", "did you mean rollout.temperature?"),
        ("stage=1", "stage is a key of `contour-rl sft` only"),
        ("steps=-1", "steps: the value should be greater than 0"),
        ("learner.vlim_rate=nan", "learner.vlim_rate: the value should be a finite number"),
        ("rollout.engine=sglang", "rollout.engine: the value should be 'auto', 'vllm' or 'torch', not 'sglang'"),
        ("rollout.workers=17", "leave some idle"),
        ("cluster.address=http://head:8265", "a URL is for contour-rl submit"),
        ("out=gs://bucket/run", "neither a path nor an s3:// address"),
        ("steps", "not of the form key=value"),
    ],
)
def test_an_error_names_the_key(override, message):
    with pytest.raises(UserError) as error:
        load_config(TrainRun, "tiny", [override])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 1\nsteps: 2", "line 2: steps is set twice"),
        ("a: b: c", "line 1"),
        ("steps=3", "key: value"),
        ("", "model"),
        ("steps:\xa01\nseed: 2", "no-break space"),
        ("learner:\n\tworkers: 2", "line 2: .*tab"),
        ("out: \u201cruns/a\u201d", "curly quotes"),
        ("model: tiny\nlearner.vlim_rate: 0,5", "learner.vlim_rate"),
        ("# caf\udce9", "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text, "utf-8", "surrogateescape")
    with pytest.raises(UserError, match=message):
        load_config(TrainRun, str(tmp_path / "run.yaml"))


def test_the_reference_page_is_what_the_schema_gives():
    page = Path(__file__).parent.parent / "docs/configuration.md"
    assert page.read_text() == "\n".join(reference.lines()) + "\n"
