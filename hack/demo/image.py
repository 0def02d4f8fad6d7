"""An image that is simple enough for a small model to describe."""

from PIL import Image, ImageDraw


def draw_house(path):
    image = Image.new("RGB", (512, 512), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 390, 512, 512), fill="forestgreen")
    draw.ellipse((390, 30, 480, 120), fill="yellow")
    draw.rectangle((120, 240, 360, 420), fill="white", outline="black", width=3)
    draw.polygon([(90, 240), (240, 110), (390, 240)], fill="red", outline="black", width=3)
    draw.rectangle((215, 320, 265, 420), fill="saddlebrown", outline="black", width=3)
    for left in (140, 165, 290, 315):
        for top in (275, 300):
            draw.rectangle((left, top, left + 25, top + 25), fill="lightblue", outline="black", width=2)
    path.parent.mkdir(exist_ok=True)
    image.save(path)
