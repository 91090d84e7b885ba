"""A review in Chromium: failures keep its decisions, and the keyboard reaches all of it."""

from urllib.parse import urlsplit

import pytest
from page_actions import download_result, drop_file, is_unobscured, mock_edits, submit_text
from playwright.sync_api import expect
from server_samples import TOKEN, create_test_app, run_server

TEXT = "图书官的味道很不措，包果到了"
LONG_TEXT = "\n\n".join(f"{index}。周末我们去看书，楼下那家的味道很不措。" for index in range(40))


def has_unload_prompt(page):
    return page.evaluate("!dispatchEvent(new Event('beforeunload', { cancelable: true }))")


@pytest.mark.parametrize("width", [1280, 700])
def test_download_error_is_in_view_and_clears_after_success(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    with run_server(create_test_app("corrector")) as url:
        page.goto(url)
        drop_file(page, "a.txt", LONG_TEXT.encode())
        page.click("#accept-all")
    page.locator("#result-text p").last.scroll_into_view_if_needed()
    page.click("#download")
    expect(page.locator("#error")).to_contain_text("doesn't answer")
    assert page.evaluate("scrollY") > 800
    assert is_unobscured(page.locator("#error")) and is_unobscured(page.locator("#download"))
    with run_server(create_test_app("corrector"), urlsplit(url).port):
        assert download_result(page)[1].decode() == LONG_TEXT.replace("措", "错")
    expect(page.locator("#error")).to_be_hidden()


def test_review_continues_after_server_restarts_with_token(page):
    with run_server(create_test_app("corrector")) as url:
        page.goto(url)
        drop_file(page, "a.txt", TEXT.encode())
        page.get_by_role("button", name="Accept", exact=True).first.click()
    with run_server(create_test_app("corrector", token=TOKEN), urlsplit(url).port):
        page.click("#download")
        expect(page.locator("#token")).to_be_focused()
        page.keyboard.type(TOKEN)  # It contains the shortcut keys A and R.
        with page.expect_download() as download:
            page.keyboard.press("Enter")
        assert download.value.path().read_bytes().decode() == TEXT.replace("官", "馆")
    expect(page.locator("#login")).to_be_hidden()


@pytest.mark.parametrize(
    ("name", "data", "notice"),
    [
        ("b.pdf", b"%PDF-1.7", "#error"),
        ("b.docx", b"PK damaged", "#error"),
        ("b.txt", b"", "#error"),
        ("b.txt", TEXT.encode("gbk"), "#question"),
        ("b.csv", "甲,乙\n".encode(), "#question"),
    ],
    ids=["unsupported", "damaged", "empty", "unknown_encoding", "table"],
)
def test_file_that_does_not_open_keeps_the_review(page, name, data, notice):
    drop_file(page, "a.txt", TEXT.encode())
    page.get_by_role("button", name="Accept", exact=True).first.click()
    drop_file(page, name, data)
    expect(page.locator(notice)).to_be_visible()
    assert download_result(page) == ("a.proofread.txt", TEXT.replace("官", "馆").encode())


def test_stopping_another_document_keeps_the_review(page):
    drop_file(page, "a.txt", TEXT.encode())
    page.get_by_role("button", name="Accept", exact=True).first.click()
    page.route("**/predict", lambda route: None)
    with page.expect_request("**/predict"):
        drop_file(page, "b.txt", TEXT.encode())
    page.click("#stop")
    assert download_result(page) == ("a.proofread.txt", TEXT.replace("官", "馆").encode())


def test_any_change_after_download_counts_as_unsaved(page):
    submit_text(page, "corrector", TEXT)
    accept = page.get_by_role("button", name="Accept", exact=True).first
    expect(accept).to_be_visible()
    assert not has_unload_prompt(page)
    accept.click()
    assert has_unload_prompt(page)
    download_result(page)
    assert not has_unload_prompt(page)
    accept.click()
    assert has_unload_prompt(page)


def test_slow_download_shows_busy_state_and_sends_one_request(page):
    drop_file(page, "a.txt", TEXT.encode())
    page.click("#accept-all")
    routes = []
    page.route("**/documents/write", lambda route: routes.append(route))
    with page.expect_request("**/documents/write"):
        page.click("#download", click_count=3)
    expect(page.locator("#busy-indicator")).to_have_css("opacity", "1")
    expect(page.locator("#download")).to_be_disabled()
    [route] = routes
    with page.expect_download():
        route.continue_()
    expect(page.locator("#download")).to_be_enabled()
    expect(page.locator("#busy-indicator")).to_be_hidden()


@pytest.mark.parametrize(("width", "height"), [(700, 800), (1280, 720), (375, 667)])
def test_current_mark_and_card_stay_in_view(page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    drop_file(page, "a.txt", LONG_TEXT.encode())
    expect(page.locator("#list li")).to_have_count(40)
    for key in ["a"] * 16 + ["ArrowUp"] * 12 + ["Tab"] * 12 + ["Shift+Tab"] * 14:
        page.keyboard.press(key)
        assert is_unobscured(page.locator("mark.current")), key
        assert is_unobscured(page.locator("li.current [name=accepted]")), key


def test_keys_act_on_the_focused_card_and_move_to_an_open_one(page):
    mock_edits(page, (0, "甲", "一"), (1, "乙", "二"), (2, "丙", "三", "叁", ""), (3, "丁", "四", "肆"))
    submit_text(page, "corrector", "甲乙丙丁")
    cards = page.locator("#list li")
    cards.nth(1).get_by_role("button", name="Reject").focus()
    page.keyboard.press("a")
    expect(cards.nth(2)).to_be_focused()
    page.keyboard.press("2")
    page.keyboard.press("1")
    expect(cards.nth(0)).to_be_focused()
    page.keyboard.press("r")
    assert download_result(page)[1].decode() == "甲二肆"
    for key in ("ArrowDown", "u"):
        page.keyboard.press(key)
    expect(page.locator("#summary")).to_have_text("2 accepted · 1 rejected · 1 to review")
