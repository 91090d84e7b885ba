"""The page and the OpenAPI page, in Chromium."""

import json
import re

from page_actions import download_result, drop_file, mock_edits, submit_text
from playwright.sync_api import expect
from server_samples import TOKEN, create_test_app, get_predictors, run_server

TEXT = "𠮷👩‍💻的图书官<img src=x>\n\n  味道很不措，包果到了"


def test_only_accepted_suggestions_are_downloaded_and_copied(page):
    submit_text(page, "corrector", TEXT)
    expect(page.locator("#result-text del")).to_have_text(["官", "措", "果"])
    page.keyboard.press("a")
    page.keyboard.press("r")
    expect(page.locator("#summary")).to_have_text("1 accepted · 1 rejected · 1 to review")
    assert page.locator("#result-text p").first.inner_text() == "𠮷👩‍💻的图书馆<img src=x>"
    assert download_result(page) == ("text.proofread.txt", TEXT.replace("官", "馆").encode())
    page.click("#language")
    page.get_by_role("button", name="接受", exact=True).first.click()  # A second click undoes it.
    expect(page.locator("#summary")).to_have_text("已接受 0 · 已拒绝 1 · 待处理 2")
    page.click("#accept-all")
    page.click("#copy")
    assert page.evaluate("navigator.clipboard.readText()") == TEXT.replace("官", "馆").replace("果", "裹")


def test_insertions_deletions_and_alternatives(page):
    mock_edits(page, (1, "", "们"), (2, "的", ""), (3, "署", "树", "书"))
    submit_text(page, "corrector", "𠮷的的署")
    page.get_by_role("button", name="书").click()
    page.click("#accept-all")
    assert download_result(page)[1].decode() == page.inner_text("#result-text").strip() == "𠮷们的书"


def test_dropped_document_is_downloaded_in_its_original_format(page):
    drop_file(page, "a.pdf", b"%PDF-1.7")
    expect(page.locator("#error")).to_contain_text("a.pdf")
    text = "1\r\n00:00:01,000 --> 00:00:02,000\r\n<i>图书官</i>的味道很不措\r\n"
    drop_file(page, "字幕.srt", text.encode("gbk"))
    page.get_by_label("gb18030").check()
    page.click("#question button")
    page.get_by_role("button", name="Accept", exact=True).last.click()
    assert download_result(page) == ("字幕.proofread.srt", text.replace("措", "错").encode("gbk"))


def test_a_table_asks_for_its_columns_and_code_gets_no_suggestion(page):
    drop_file(page, "a.csv", "甲,乙\n图书官,味道很不措\n".encode())
    page.get_by_label("乙").check()
    page.click("#question button")
    page.click("#accept-all")
    assert download_result(page)[1].decode() == "甲,乙\n图书官,味道很不错\n"
    page.click("#back")
    drop_file(page, "a.md", "去`图书官`看书，很不**措**".encode())
    expect(page.locator("#result-text del")).to_have_text(["措"])


def test_a_tagger_shows_words_tags_and_entities(page):
    text = "𠮷家在北京，中国科学院 GDP 增长"
    analysis = get_predictors()["tagger"].predict(text)
    submit_text(page, "tagger", text)
    expect(page.locator(".word")).to_have_text(list(map(str.__add__, analysis.words, analysis.pos)))
    entities = [
        re.sub("[a-z]|Place", "", text_content)
        for text_content in page.locator("#result-text .entity").all_text_contents()
    ]
    assert entities and entities == [entity.text for entity in analysis.entities]
    assert json.loads(download_result(page)[1])[0]["words"] == analysis.words


def test_legend_names_each_part_of_speech_of_a_known_tag_set(page):
    def submit_tags(*tags):
        result = {"words": ["我", "来"], "spans": [[0, 1], [1, 2]], "pos": tags, "entities": []}
        page.route("**/predict", lambda route: route.fulfill(json={"results": [result]}), times=1)
        submit_text(page, "tagger", "我来")
        expect(page.locator(".word small")).to_have_text(list(tags))

    page.click("#language")
    submit_tags("r", "v")
    expect(page.locator("#legend dl > *")).to_have_text(["r", "代词", "v", "动词"])
    submit_tags("PN", "v")
    expect(page.locator("#legend")).to_have_count(0)


def test_the_other_kinds_show_their_predictions(page):
    submit_text(page, "questions", "天气", "𠮷𠮷今天天气好")
    expect(page.locator(".highlight")).to_have_text(
        get_predictors()["questions"].predict("天气", "𠮷𠮷今天天气好").text
    )
    submit_text(page, "cloze", "𠮷天[MASK]好")
    prediction = get_predictors()["cloze"].predict("𠮷天[MASK]好")[0].guesses[0].text
    expect(page.locator("#result-text")).to_have_text(f"𠮷天{prediction}好")
    submit_text(page, "classification", "天气")
    labels = list(get_predictors()["classification"].predict("天气").probabilities)
    expect(page.locator(".probabilities span")).to_have_text(labels)


def test_the_page_asks_for_the_token(page):
    with run_server(create_test_app("corrector", token=TOKEN)) as url:
        page.goto(url)
        page.fill("#token", "another")
        page.keyboard.press("Enter")
        expect(page.locator("#error")).to_have_text("That token is wrong.")
        page.fill("#token", TOKEN)
        page.keyboard.press("Enter")
        page.click("#example")
        expect(page.locator("#result-text ins")).to_contain_text(["馆"])


def test_the_openapi_page_calls_an_endpoint_offline(page):
    page.goto("/docs")
    page.click("[data-path='/correct']")
    page.click("button.execute")
    expect(page.locator(".live-responses-table")).to_contain_text('"corrected"')
