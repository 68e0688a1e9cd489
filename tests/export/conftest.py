import pytest


@pytest.fixture(scope="package")
def mlflow(tmp_path_factory):
    library, folder = pytest.importorskip("mlflow"), tmp_path_factory.mktemp("mlflow")
    library.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
    number = library.create_experiment("tests", artifact_location=(folder / "files").as_uri())
    library.set_experiment(experiment_id=number)
    yield library
    library.set_experiment(experiment_id="0")  # which every store has
    library.set_tracking_uri(None)
