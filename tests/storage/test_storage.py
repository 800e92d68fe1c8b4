import io
import json
import os
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import bhmopt as bo
from bhmopt import storage
from bhmopt.identification.batch import Batch
from tests.mixtures import mixture
from tests.storage import fixtures
from tests.storage.saved_models import decision, predictors, summary

VERSION_1_KINDS = ("gp", "hybrid", "equations", "network", "variational", "affine", "grid")
KINDS = (*VERSION_1_KINDS, "given")
VERSION_1 = Path(__file__).parent / "version_1"
VERSION_2 = Path(__file__).parent / "version_2"
EXPECTED_2 = json.loads((VERSION_2 / "expected.json").read_text(encoding="utf-8"))

WITHOUT_LEARNING_LIBRARIES = """
import json, sys
class Absent:
    def find_spec(name, *_):
        if name.split(".")[0] in ("torch", "pymc", "pytensor", "arviz", "idaes"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent)
import bhmopt as bo
from bhmopt import storage
from tests.storage import fixtures
from tests.storage.saved_models import decision, summary
loaded = {name: bo.load(f"{sys.argv[1]}/{name}") for name in sys.argv[2:]}
print(json.dumps({name: summary(p) + (decision(p) if name != "grid" else []) for name, p in loaded.items()}))
"""


@pytest.fixture(scope="module")
def made():
    return predictors()


def rewritten(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return target


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_predictor_is_identical_and_saves_to_the_same_bytes(kind, made, tmp_path):
    made[kind].save(tmp_path / "first")
    loaded = bo.load(tmp_path / "first")
    loaded.save(str(tmp_path / "second"))
    assert type(loaded) is type(made[kind])
    assert (summary(loaded), repr(loaded)) == (summary(made[kind]), repr(made[kind]))
    assert loaded.signature == made[kind].signature
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]


def test_predictions_and_decisions_are_identical_without_torch_or_pymc(made, tmp_path):
    for name, predictor in made.items():
        predictor.save(tmp_path / name)
    command = [sys.executable, "-c", WITHOUT_LEARNING_LIBRARIES, tmp_path, *made]
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=False)
    assert run.returncode == 0, run.stderr
    here = {name: summary(p) + (decision(p) if name != "grid" else []) for name, p in made.items()}
    assert json.loads(run.stdout) == here


@pytest.mark.parametrize("kind", VERSION_1_KINDS)
def test_version_1_files_still_load(kind):
    expected = pd.read_csv(VERSION_1 / "expected.csv")[kind].tolist()
    assert summary(bo.load(VERSION_1 / f"{kind}.bhm")) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("kind", sorted(EXPECTED_2.keys() - {"controller"}))
def test_version_2_files_still_load(kind):
    predictions = fixtures.predictions(bo.load(VERSION_2 / f"{kind}.bhm"))
    assert predictions == pytest.approx(EXPECTED_2[kind], rel=1e-6)


def test_a_controller_carries_on_from_a_version_2_file():
    mpc = fixtures.controller(bo.load(VERSION_2 / "system.bhm"))
    mpc.restore(VERSION_2 / "controller.state")
    assert list(mpc.step({"level": 1.1}).state.values()) == pytest.approx(EXPECTED_2["controller"], rel=1e-4)


def test_every_predictor_class_is_covered(made):
    own = {kind for kind in storage.SCHEMA if issubclass(kind, bo.Predictor)}
    own.remove(Batch)  # its inputs are a profile, and it is saved in the tests of identification
    assert {type(predictor) for predictor in made.values()} == own


def test_damage_anywhere_is_an_error_or_harmless(made, tmp_path):
    path, rng = tmp_path / "model", np.random.default_rng(0)
    made["network"].save(path)
    whole, refused = path.read_bytes(), 0
    for position in rng.integers(len(whole), size=150):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x10]) + whole[position + 1 :])
        try:
            assert summary(bo.load(path)) == summary(made["network"])
        except bo.DataError:
            refused += 1
    assert refused > 100
    for content in (b"", b"x,y\n1,2\n", whole[:-30], whole[: len(whole) // 2]):
        path.write_bytes(content)
        with pytest.raises(bo.DataError, match="damaged"):
            bo.load(path)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b'"version": 3', b'"version": 4', "version 4.*Upgrade"),
        (b'"HybridModel"', b'"Path"', "damaged"),
        (b'"sample_names"', b'"predict"', "damaged"),
        (b'"sin"', b'"loadtxt"', "not arithmetic"),
        (b'"kernel": "matern52"', b'"kernel": 5', "damaged"),
    ],
)
def test_a_description_that_is_newer_or_foreign_is_refused(old, new, words, made, tmp_path):
    made["hybrid"].save(tmp_path / "model")
    edited = rewritten(tmp_path / "model", tmp_path / "edited", lambda _, content: content.replace(old, new))
    with pytest.raises(bo.DataError, match=words):
        bo.load(edited)


def test_pickled_arrays_are_refused(made, tmp_path):
    made["gp"].save(tmp_path / "model")
    np.save(pickled := io.BytesIO(), np.array([{}], dtype=object))
    edited = rewritten(
        tmp_path / "model",
        tmp_path / "edited",
        lambda name, old: pickled.getvalue() if name == "0.npy" else old,
    )
    with pytest.raises(bo.DataError, match="allow_pickle"):
        bo.load(edited)


def test_a_failed_save_leaves_the_old_file(made, tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    made["gp"].save(tmp_path / "model")
    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(bo.DataError, match="No space"):
        made["network"].save(tmp_path / "model")
    assert os.listdir(tmp_path) == ["model"]
    assert summary(bo.load(tmp_path / "model")) == summary(made["gp"])


def test_bad_paths_and_foreign_predictors_are_named(made, tmp_path):
    for call, path in [
        (bo.load, "absent"),
        (bo.load, ""),
        (made["gp"].save, "no/folder"),
        (made["gp"].save, ""),
    ]:
        with pytest.raises(bo.DataError, match="Cannot"):
            call(tmp_path / path)
    with pytest.raises(bo.ModelError, match="LinearMixture"):
        mixture().save(tmp_path / "model")


@dataclass
class OwnGlassBox:
    inputs: tuple = ("x",)
    parameters: tuple = ("k",)
    outputs: tuple = ("y",)
    needs_solve: bool = False

    def values(self, x, theta, xp=None):
        return theta[:, None] * x

    def sensitivities(self, x, theta):
        return self.values(x, theta), (x + 0 * theta[:, None])[..., None]


@pytest.mark.parametrize("held", [{}, {"w": 1.0}])
def test_a_glass_box_that_is_not_formulas_is_asked_for(held, made, tmp_path):
    hybrid = bo.HybridModel(OwnGlassBox(), draws={"k": [1.0, 2.0]}, inputs=["x", *held])
    hybrid = hybrid.given(held) if held else hybrid
    hybrid.save(tmp_path / "model")
    for wrong in (None, OwnGlassBox(parameters=("c",))):
        with pytest.raises(bo.ModelError, match=r"glass_box=.*'k'"):
            bo.load(tmp_path / "model", glass_box=wrong)
    assert summary(bo.load(tmp_path / "model", glass_box=OwnGlassBox())) == summary(hybrid)
    made["gp"].save(tmp_path / "model")
    with pytest.raises(bo.ModelError, match="leave out"):
        bo.load(tmp_path / "model", glass_box=OwnGlassBox())


@pytest.fixture
def own_schema():
    with patch.dict(storage.SCHEMA), patch.dict(storage.schema.READERS):
        yield


def test_a_file_outlives_renaming_its_class_and_fields(own_schema, tmp_path):
    @storage.stored("Tank", "level")
    @dataclass
    class Before(storage.Saveable):
        level: float

    Before(2.5).save(tmp_path / "model")
    del storage.SCHEMA[Before]

    @dataclass
    class After(storage.Saveable):
        height: float
        area: float = 1.0

    with pytest.raises(TypeError, match="height"):
        storage.stored("Tank", "level area")(After)
    storage.stored("Tank", "level area", level="height")(After)
    assert bo.load(tmp_path / "model") == After(2.5, 1.0)


def test_readers_turn_retired_classes_and_keys_of_older_files_into_todays(own_schema, tmp_path):
    @storage.stored("Circle", "radius")
    @dataclass
    class Circle:
        radius: float

    @storage.stored("Tank", "level base")
    @dataclass
    class Before(storage.Saveable):
        level: float
        base: Circle

    Before(2.5, Circle(2.0)).save(tmp_path / "today")
    older = rewritten(
        tmp_path / "today", tmp_path / "older", lambda _, text: text.replace(b'"version": 3', b'"version": 2')
    )
    del storage.SCHEMA[Before], storage.SCHEMA[Circle]

    @storage.stored("Tank", "level volume")
    @dataclass
    class After(storage.Saveable):
        level: float
        volume: float

    @storage.reader("Circle", last_version=2)
    def area(radius: float):
        return 3 * radius**2

    @storage.reader("Tank", last_version=2)
    def tank(base: float, **kept):
        return After(volume=base * kept["level"], **kept)

    assert bo.load(older) == After(2.5, 30.0)
    with pytest.raises(bo.DataError, match="Tank has no 'base'"):
        bo.load(tmp_path / "today")


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([7, 3]),
        pd.Index(["<b>", "é"]),
        pd.Index([0.5, np.nan]),
        pd.to_datetime(["2026-03-01 10:00", "2026-03-02 11:30"]),
        pd.MultiIndex.from_tuples([("A", 1), ("B", 2)]),
    ],
)
def test_a_table_keeps_its_labels(index, own_schema, tmp_path):
    @storage.stored("Holder", "table")
    @dataclass
    class Holder(storage.Saveable):
        table: pd.DataFrame

    table = pd.DataFrame({"T (K)": [1.5, np.nan], "y": [2.0, 3.0]}, index)
    Holder(table).save(tmp_path / "model")
    assert bo.load(tmp_path / "model").table.equals(table)
