"""The plug-in of each model, by model name."""

from facetrec.components.maint.plugin import PLUGIN as MAINT
from facetrec.components.mamf.plugin import PLUGIN as MAMF
from facetrec.components.plugin import Plugin

PLUGINS: dict[str, Plugin] = {"maint": MAINT, "mamf": MAMF}
