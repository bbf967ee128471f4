"""Prompts that ask for a given text again, with changes. They are model-written."""

from vllm_accel.tools.prompts import Prompt

_TASKS = {
    "Fix the spelling mistakes in this text, and change nothing else.": (
        "The libary opens at nine on weekdays and at ten on Saturdays. Members may borow up to "
        "eight books at a time, and keep them for three weeks. A book that nobody else has "
        "reserved can be renewed twice, either at the desk or on our websight. Childrens' books "
        "carry no fines. The reading room on the second floor is kept quite, so please take phone "
        "calls in the stairwell."
    ),
    "Rewrite this email so that the meeting is on Thursday instead of Tuesday.": (
        "Dear Maria,\n\nThank you for sending the revised budget. I have read it and have only two "
        "small questions about the travel costs. Could we meet on Tuesday at three o'clock in the "
        "small conference room? If Tuesday does not suit you, please suggest another time. I will "
        "bring printed copies of last year's figures.\n\nBest regards,\nTom"
    ),
    "Rename the variable total to result in this function.": (
        "def average_price(orders):\n    total = 0\n    count = 0\n    for order in orders:\n"
        "        if order.cancelled:\n            continue\n        total += order.price * "
        "order.quantity\n        count += order.quantity\n    if count == 0:\n        raise "
        'ValueError("no orders to average")\n    return total / count'
    ),
    "Rewrite this paragraph in the past tense.": (
        "Every morning the baker unlocks the shop before dawn. She lights the ovens, weighs the "
        "flour and sets the first loaves to rise. By seven a queue forms outside the door, and the "
        "smell of warm bread drifts down the street. Her son carries the trays to the counter "
        "while she takes the orders."
    ),
    "Change the port to 9090 in this JSON, and give the whole file.": (
        '{\n  "name": "inventory-service",\n  "host": "localhost",\n  "port": 8080,\n  "database": '
        '{\n    "engine": "postgres",\n    "pool_size": 10,\n    "timeout_seconds": 30\n  },\n  '
        '"features": ["search", "export", "audit"],\n  "debug": false\n}'
    ),
    "Replace butter with olive oil in this recipe.": (
        "Melt the butter in a wide pan over a low heat. Add the sliced onions and a pinch of salt, "
        "and cook them gently for twenty minutes until they are soft and golden. Stir in the rice, "
        "then add the stock one ladle at a time. When the rice is tender, take the pan off the "
        "heat and beat in the cheese and a little more butter."
    ),
    "Add a comment above each line of this SQL query.": (
        "SELECT customers.name, SUM(invoices.amount) AS revenue\nFROM customers\nJOIN invoices ON "
        "invoices.customer_id = customers.id\nWHERE invoices.paid_on >= '2024-01-01'\nGROUP BY "
        "customers.name\nORDER BY revenue DESC\nLIMIT 20;"
    ),
    "Correct the grammar of this report.": (
        "The team have finish the first stage of the bridge inspection. Two of the northern "
        "supports shows cracks near the waterline, and the paint on the railings are peeling. We "
        "recommends that heavy vehicles is kept off the bridge until the supports has been "
        "repaired. A second inspection is plan for the spring."
    ),
    "Turn this list into a numbered list.": (
        "- Check that the printer is plugged in and switched on\n- Open the front cover and remove "
        "any jammed paper\n- Take out the toner cartridge and shake it gently\n- Put the cartridge "
        "back until it clicks into place\n- Close the cover and print a test page\n- Call the help "
        "desk if the light is still red"
    ),
    "Make this notice more polite, and keep all of its facts.": (
        "The car park will be closed from Monday the third of June until Friday the seventh of "
        "June for resurfacing. Move your car by Sunday evening. Cars left behind will be towed at "
        "the owner's expense. Use the public car park on Mill Lane, and keep your receipts if you "
        "want a refund from the office."
    ),
    "Change the name Anna to Lucy in this story.": (
        "Anna found the key under a loose stone by the garden wall. It was small and green with "
        "age, and it fitted none of the doors in the house. For a week Anna carried it in her "
        "pocket, trying every lock she passed. On the eighth day her grandmother saw it, turned "
        "pale, and asked Anna to follow her up to the attic."
    ),
    "Change var to const in this JavaScript.": (
        "function renderList(items) {\n  var list = document.createElement('ul');\n  "
        "items.forEach(function (item) {\n    var entry = document.createElement('li');\n    "
        "entry.textContent = item.title;\n    list.appendChild(entry);\n  });\n  var holder = "
        "document.getElementById('results');\n  holder.replaceChildren(list);\n}"
    ),
}
EDITS = [Prompt(f"{task}\n\n{text}") for task, text in _TASKS.items()]
