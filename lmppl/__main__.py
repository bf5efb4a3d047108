from lmppl.cli import launch

launch()
