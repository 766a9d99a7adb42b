"""Makes tables, figures and web pages from run folders alone, without torch or the data.

- `page.py` writes one run's `report.html`, from the words of `headline.py`, `verdict.py` and
  `symptoms.py`, the tables of `page_tables.py` and the figures of `curves.py` and `pictures.py`.
- `comparison.py` compares many runs for `fedssl compare`, with `grouping.py`, `columns.py`,
  `pivot.py` and `comparison_plots.py`.
- `contact_sheet.py` writes the page on which people label images.
"""
