"""Headless Chromium, driven by what a person sees: labels, links and text."""

import os
import shutil
import urllib.parse

from harness.ports import HOST
from harness.process import TIMEOUT, wait_for
from selenium import webdriver
from selenium.common import WebDriverException
from selenium.webdriver.common.by import By
from visitor import PASSWORD

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-dev-shm-usage", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}, EXCLUDE localhost",
]


class Browser(webdriver.Chrome):
    def __init__(self):
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):  # As root, it starts in no other way.
            options.add_argument(flag)
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        # Given a driver, Selenium downloads none.
        super().__init__(options, webdriver.ChromeService(shutil.which("chromedriver")))
        self.set_page_load_timeout(TIMEOUT)

    def set_up(self, *, width=1100, height=800, scheme="light", scripts=False):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        colours = {"name": "prefers-color-scheme", "value": scheme}
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [colours]})
        self.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": not scripts})

    def log_in(self, port, path="/", password=PASSWORD):
        """The browser then sends the password with every request to that port, whichever site makes it."""
        self.get(f"http://ann:{urllib.parse.quote(password)}@{HOST}:{port}{path}")
        self.get(f"http://{HOST}:{port}{path}")

    def all(self, selector):
        return self.find_elements(By.CSS_SELECTOR, selector)

    @property
    def text(self):
        return self.all("body")[0].text

    def field(self, label):
        return self.find_element(By.CSS_SELECTOR, f'[aria-label^="{label}"]')

    def click(self, words):
        """Click the first link or button with these words, and wait for the next page."""
        path = f'(//a|//button)[contains(normalize-space(), "{words}")]'
        self.leave_by(self.find_element(By.XPATH, path).click)

    def leave_by(self, action):
        (old,) = self.all("html")
        action()

        def has_left():
            try:
                return self.all("html") not in ([], [old])
            except WebDriverException:  # Between two pages.
                return False

        wait_for(has_left)
