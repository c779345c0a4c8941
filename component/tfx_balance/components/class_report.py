"""The ClassReport artifact, and how a notebook shows it."""

from tfx import types
from tfx.orchestration.experimental.interactive import visualizations

from tfx_balance.artifact.layout import REPORT_HTML
from tfx_balance.reporting import page
from tfx_balance.storage import files


class ClassReport(types.Artifact):
    """A folder with `report.json` and `report.html`."""

    # Kubeflow v2 imports the class by this name, and allows no typed properties.
    TYPE_NAME = "tfx_balance.ClassReport"


class ClassReportVisualization(visualizations.ArtifactVisualization):
    ARTIFACT_TYPE = ClassReport

    def display(self, artifact: types.Artifact) -> None:
        from IPython import display

        display.display(display.HTML(page.framed(files.read(f"{artifact.uri}/{REPORT_HTML}").decode())))


visualizations.get_registry().register(ClassReportVisualization)
