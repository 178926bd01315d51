"""Tests reports and hand-ins in Chromium and Firefox: the replay controls, the mobile layout, and printing.

It also builds a hand-in from formulas.md, and tests its formulas, table and photo there and in WebKit.

    rl_env/bin/python release/browser.py OUTPUT_DIRECTORY PAGE.html ...

Requires requirements-dev.txt, and chromium, chromedriver, firefox, geckodriver, WebKitWebDriver and Poppler's
tools on the PATH. WebKit needs a display: on a server, put `xvfb-run` before the command.
Screenshots and PDF files are written to OUTPUT_DIRECTORY for manual review.
"""

import base64
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.common.print_page_options import PrintOptions
from selenium.webdriver.remote.webdriver import WebDriver
from selenium.webdriver.remote.webelement import WebElement
from selenium.webdriver.support.ui import Select, WebDriverWait

CHROMIUM_FLAGS = (
    "--headless",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
)
MOBILE_WIDTH_PX = 360
# A browser window has a minimum width above MOBILE_WIDTH_PX, but an iframe has none.
MOBILE_FRAME_HTML = (
    '<body style="margin:0"><iframe src="{url}" style="width:{width}px;height:1500px;border:0"></iframe>'
)
MEASURE_LAYOUT_SCRIPT = """
const overflowingElements = [...document.querySelectorAll(".wide")].filter(
  (element) => element.scrollWidth > element.clientWidth);
return {
  scroll_width: document.documentElement.scrollWidth,
  missing_scroll_hint_count: overflowingElements.filter(
    (element) => !getComputedStyle(element, "::before").content.includes("Slide")).length,
  downscaled_image_count: [...document.images].filter(
    (image) => image.width < Math.min(600, image.naturalWidth)).length,
};"""


# The first column must stay in view when a table is scrolled to its end.
COUNT_HIDDEN_FIRST_COLUMNS_SCRIPT = """
return [...document.querySelectorAll(".wide:has(> table)")].filter((container) => {
  container.scrollLeft = container.scrollWidth;
  const cellLeft = container.querySelector("tr > :first-child").getBoundingClientRect().left;
  return cellLeft < container.getBoundingClientRect().left - 1;
}).length;"""
MEASURE_FORMULAS_SCRIPT = """
const getBox = (element) => element.getBoundingClientRect();
const formulas = [...document.querySelectorAll("math")];
const findFormula = (number) => formulas[number - 1];
const boxed = document.querySelector("menclose[notation=box]");
const matrix = findFormula(1).querySelector("mtable");
const isClipped = (text) => {
  const context = document.createElement("canvas").getContext("2d");
  const style = getComputedStyle(text);
  context.font = `${style.fontSize} ${style.fontFamily}`;
  return getBox(text).width < 0.9 * context.measureText(text.textContent).width;
};
return {
  formula_count: formulas.filter((formula) => getBox(formula).width > 0 && getBox(formula).height > 0).length,
  overflowing_count: formulas.filter((formula) => formula.scrollWidth > formula.clientWidth + 1
    && formula.getAttribute("display") === "block").length,
  bracket_height_ratio: getBox(findFormula(1).querySelector("mo")).height / getBox(matrix).height,
  equals_signs: [...findFormula(2).querySelectorAll("mtd:nth-child(2) > mo:first-child")].map(
    (sign) => [getBox(sign).left, getBox(sign).top]),
  overlapping_cell_count: [...document.querySelectorAll("mtd > msub > :last-child")].filter(
    (subscript) => getBox(subscript).right > getBox(subscript.closest("mtd")).right + 1).length,
  clipped_texts: [...document.querySelectorAll("mtext")].filter(isClipped).map((text) => text.textContent),
  box_margin_px: getBox(boxed).width - getBox(boxed.firstElementChild).width,
};"""
FORMULA_COUNT = 40
WIDE_TABLE_VALUES = [f"{column}.0625" for column in range(101, 119)]
MIN_PRINTED_PHOTO_WIDTH_MM = 150


def start_chromium() -> WebDriver:
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in CHROMIUM_FLAGS:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root otherwise
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def start_firefox() -> WebDriver:
    options = webdriver.FirefoxOptions()
    options.binary_location = shutil.which("firefox") or shutil.which("firefox-esr")
    options.add_argument("--headless")
    options.set_preference("network.dns.disabled", True)  # the pages must work offline
    return webdriver.Firefox(options, webdriver.FirefoxService(shutil.which("geckodriver")))


def start_webkit() -> WebDriver:
    return webdriver.WebKitGTK(
        webdriver.WebKitGTKOptions(), webdriver.WebKitGTKService(shutil.which("WebKitWebDriver"))
    )


def check_replay(driver: WebDriver, replay_index: int) -> None:
    """Test play, pause, the keyboard and the episode menu of the current page's replay at `replay_index`."""

    def find_element(class_selector: str) -> WebElement:
        replay = driver.find_elements(By.CSS_SELECTOR, ".replay")[replay_index]
        return replay.find_element(By.CSS_SELECTOR, class_selector)

    def get_row_index() -> int:
        return int(find_element(".slider").get_property("value"))

    assert "t = 0.00 s" in find_element(".reading").text
    assert "the motor" in find_element(".scene").text
    if "the push" in find_element(".chart").text:
        assert "the push" in find_element(".scene").text
    initial_height = find_element(".reading").size["height"]

    Select(find_element(".speed")).select_by_value("0.1")
    find_element(".play").click()
    WebDriverWait(driver, timeout=9, poll_frequency=0.01).until(lambda _: get_row_index() > 0)
    find_element(".play").click()
    paused_row_index = get_row_index()
    paused_cursor_x = find_element(".cursor").get_attribute("x1")
    time.sleep(0.2)
    assert get_row_index() == paused_row_index
    find_element(".slider").send_keys(Keys.HOME if paused_row_index > 5 else Keys.ARROW_RIGHT)
    assert find_element(".cursor").get_attribute("x1") != paused_cursor_x

    Select(find_element(".speed")).select_by_value("20")
    find_element(".slider").send_keys(Keys.SPACE)
    WebDriverWait(driver, timeout=40).until(lambda _: "end:" in find_element(".reading").text)
    assert find_element(".reading").size["height"] == initial_height

    episode_menu = Select(find_element(".episode"))
    failure_flags = [":" in option.text for option in episode_menu.options if option.text.startswith("Episode")]
    assert failure_flags == sorted(failure_flags, reverse=True), "Expected the failed episodes first in the menu."
    chart_paths = []
    for episode_index in range(len(episode_menu.options)):  # the test's episodes, and then the checkpoints
        episode_menu.select_by_index(episode_index)
        assert "t = 0.00 s" in find_element(".reading").text or episode_index == 0
        chart_paths.append(find_element(".chart path").get_attribute("d"))

    # Back navigation can restore the menu's selection. The chart must show the selected episode.
    driver.get("about:blank")
    driver.back()
    selected_index = find_element(".episode").get_property("selectedIndex")
    assert find_element(".chart path").get_attribute("d") == chart_paths[selected_index]


def check_mobile_layout(driver: WebDriver, page_path: Path, screenshot_path: Path) -> None:
    """Test the layout of `page_path` at MOBILE_WIDTH_PX, and save a screenshot to `screenshot_path`."""
    frame_path = screenshot_path.with_suffix(".html")
    frame_path.write_text(MOBILE_FRAME_HTML.format(url=page_path.as_uri(), width=MOBILE_WIDTH_PX))
    driver.get(frame_path.as_uri())
    frame = driver.find_element(By.TAG_NAME, "iframe")
    frame.screenshot(str(screenshot_path))
    driver.switch_to.frame(frame)
    layout = driver.execute_script(MEASURE_LAYOUT_SCRIPT)
    assert layout["scroll_width"] <= MOBILE_WIDTH_PX, layout
    assert layout["missing_scroll_hint_count"] == 0, layout
    assert layout["downscaled_image_count"] == 0, layout
    assert driver.execute_script(COUNT_HIDDEN_FIRST_COLUMNS_SCRIPT) == 0


def measure_fill_fraction(image_path: Path) -> float:
    """Return the position of the last non-blank pixel row, as a fraction of the image's height."""
    row_has_content = np.asarray(Image.open(image_path).convert("L")).min(axis=1) < 230
    last_row_index = np.flatnonzero(row_has_content).max(initial=0)
    return round(float(last_row_index) / len(row_has_content), 2)


def print_to_pdf(driver: WebDriver, pdf_path: Path) -> None:
    """Print the current page to `pdf_path` on A4."""
    print_options = PrintOptions()
    print_options.page_width = 21.0
    print_options.page_height = 29.7
    pdf_path.write_bytes(base64.b64decode(driver.print_page(print_options)))


def check_print_layout(driver: WebDriver, pdf_path: Path) -> list[float]:
    """Print the current page to `pdf_path`, and return the fill fraction of each PDF page."""
    print_to_pdf(driver, pdf_path)
    image_pattern = f"{pdf_path.stem}-*.png"
    for stale_image_path in pdf_path.parent.glob(image_pattern):
        stale_image_path.unlink()
    subprocess.run(["pdftoppm", "-r", "45", "-png", pdf_path, pdf_path.with_suffix("")], check=True)
    fill_fractions = [measure_fill_fraction(path) for path in sorted(pdf_path.parent.glob(image_pattern))]
    for fill_fraction in fill_fractions[:-1]:
        assert fill_fraction > 0.5, f"Expected a fill fraction above 0.5 on all but the last page: {fill_fractions}"
    return fill_fractions


def check_page(driver: WebDriver, page_path: Path, output_directory: Path, file_prefix: str) -> None:
    """Run every check on `page_path`. The names of the output files start with `file_prefix`."""
    driver.get(page_path.as_uri())
    driver.save_screenshot(str(output_directory / f"{file_prefix}-wide.png"))
    fill_fractions = check_print_layout(driver, output_directory / f"{file_prefix}-printed.pdf")
    replay_count = len(driver.find_elements(By.CSS_SELECTOR, ".replay"))
    for replay_index in range(replay_count):
        driver.get(page_path.as_uri())
        check_replay(driver, replay_index)
    check_mobile_layout(driver, page_path, output_directory / f"{file_prefix}-narrow.png")
    print(f"{file_prefix}, {page_path.name}: passed. Replays: {replay_count}. Page fill fractions: {fill_fractions}")


def build_sample_hand_in(output_directory: Path) -> Path:
    """Build a hand-in from formulas.md, with a wide table and a portrait photo, and return its path."""
    sample_directory = output_directory / "sample"
    sample_directory.mkdir(exist_ok=True)
    Image.new("RGB", (2_100, 2_970), "lightgray").save(sample_directory / "page.jpg")
    Image.new("RGB", (300, 60), "steelblue").save(sample_directory / "plot.png")
    table_rows = (["learning_starts"] * len(WIDE_TABLE_VALUES), ["-"] * len(WIDE_TABLE_VALUES), WIDE_TABLE_VALUES)
    table = "\n".join(f"|{'|'.join(row)}|" for row in table_rows)
    source_path = sample_directory / "hand_in.md"
    source_path.write_text(f"{Path(__file__).with_name('formulas.md').read_text()}\n{table}\n")
    subprocess.run([sys.executable, "-m", "polelab", "report", source_path], cwd=Path(__file__).parents[1], check=True)
    return source_path.with_suffix(".html")


def check_formulas(driver: WebDriver, page_path: Path, screenshot_path: Path) -> None:
    """Test the layout of the formulas in the sample hand-in, and save a screenshot to `screenshot_path`."""
    driver.get(page_path.as_uri())
    driver.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")  # the first paint
    driver.save_screenshot(str(screenshot_path))
    layout = driver.execute_script(MEASURE_FORMULAS_SCRIPT)
    assert layout["formula_count"] == FORMULA_COUNT, layout
    assert layout["overflowing_count"] == 0, layout
    assert layout["bracket_height_ratio"] > 0.8, f"Expected stretched brackets. Is a math font installed? {layout}"
    assert layout["overlapping_cell_count"] == 0, layout
    assert layout["clipped_texts"] == [], layout
    assert layout["box_margin_px"] > 2, layout
    (first_left, first_top), (second_left, second_top) = layout["equals_signs"]
    assert abs(first_left - second_left) < 1, layout
    assert second_top > first_top + 10, layout


def check_printed_sample(driver: WebDriver, pdf_path: Path) -> None:
    """Print the sample hand-in, and test that the table has every column and that the photo is legible."""
    print_to_pdf(driver, pdf_path)
    text = "".join(subprocess.check_output(["pdftotext", "-raw", pdf_path, "-"], text=True).split())
    assert [value for value in WIDE_TABLE_VALUES if value not in text] == []
    listing = subprocess.check_output(["pdfimages", "-list", pdf_path], text=True)
    photo = re.search(r"image +(?P<width>\d{4}) .* (?P<ppi>\d+) +\d+ +\S+ +\S+$", listing, re.MULTILINE)
    assert int(photo["width"]) / int(photo["ppi"]) * 25.4 > MIN_PRINTED_PHOTO_WIDTH_MM, listing


def main() -> None:
    output_directory, *page_paths = (Path(argument).resolve() for argument in sys.argv[1:])
    output_directory.mkdir(parents=True, exist_ok=True)
    sample_path = build_sample_hand_in(output_directory)
    for browser_name, start_browser in (("chromium", start_chromium), ("firefox", start_firefox)):
        with start_browser() as driver:
            driver.set_window_size(1100, 1700)
            check_formulas(driver, sample_path, output_directory / f"{browser_name}-sample.png")
            check_printed_sample(driver, output_directory / f"{browser_name}-sample.pdf")
            check_mobile_layout(driver, sample_path, output_directory / f"{browser_name}-sample-narrow.png")
            print(f"{browser_name}, the sample hand-in: passed.")
            for page_number, page_path in enumerate(page_paths, start=1):
                check_page(driver, page_path, output_directory, f"{browser_name}-{page_number}")
    with start_webkit() as driver:  # its driver cannot print
        driver.set_window_size(1100, 1700)
        check_formulas(driver, sample_path, output_directory / "webkit-sample.png")
        print("webkit, the sample hand-in: passed.")


if __name__ == "__main__":
    main()
