"""Locators and actions that the dashboard tests share."""


def sign_in(page, url, token):
    page.goto(url)
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def locate_card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def locate_phase(page):
    return page.locator("h1 + .pill")


def count_painted_pixels(card):
    return card.locator("canvas").evaluate(
        """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height)
            .data.filter((value, index) => index % 4 === 3 && value > 100).length"""
    )
