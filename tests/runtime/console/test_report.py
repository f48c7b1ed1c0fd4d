"""The page that `eval --report` writes, in a real browser."""

from playwright.sync_api import expect
from support import roadscene


def test_the_report_does_not_scroll_sideways_or_have_faint_text(page, bundle, table, tmp_path, assert_legible):
    roadscene("eval", bundle, table, "--report", tmp_path / "report.html")
    page.set_content((tmp_path / "report.html").read_text())
    expect(page.get_by_role("heading", name="road", exact=True)).to_be_visible()
    assert_legible()
