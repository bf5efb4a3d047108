"""Display a list of results in a Python session or a notebook."""

import io

from lmppl.metrics.result import Result
from lmppl.reporting import summary, text_table


class ResultList(list[Result]):
    """Print as the command's summary table, and render as HTML in a notebook."""

    def __str__(self) -> str:
        from lmppl.reporting.terminal import print_results

        buffer = io.StringIO()
        print_results(self, buffer, use_color=False)
        return buffer.getvalue().rstrip()

    def _repr_html_(self) -> str:
        return text_table.as_html(summary.build_summary_tables(self))
